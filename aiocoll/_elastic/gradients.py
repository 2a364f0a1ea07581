"""The gradients of a job's parameters, which no `state_dict()` holds, though the next step may add to them.

A gradient that has been applied is *spent*: nearly every program drops or zeroes it before the next `backward()`. A
large one is therefore neither copied nor sent. The sign is a write to its parameter, which may have other causes, so
none counts as spent in a program that has been seen to add to an earlier step's gradient.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .._model.arrays import is_dense, is_tensor
from .._weights.shards import is_dtensor
from . import dtensors
from .contents import accessors, is_module, is_optimizer, walk
from .marks import copy_of, is_large, mark_of, sample_of

_MOST_PARTS = 256


def find_parameters(values: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Find the parameters in the `walk` of a state, by names that are the same on every rank."""
    found: dict[int, tuple[str, Any]] = {}
    for name, owner in find_owners(values):
        for index, tensor in enumerate(parameters_of(owner)):
            if id(tensor) not in found:
                found[id(tensor)] = f"{name}:{index}", tensor
    return dict(found.values())


def find_owners(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yield what may have parameters: the values of a `walk`, and the parts of such as a trainer of the user's own."""
    for path, value in values:
        if not (is_module(value) or is_optimizer(value) or is_tensor(value)) and accessors(value):
            yield from _parts_of(getattr(value, "__dict__", {}), path, 2)
        else:
            yield path, value


def find_optimizers(state: Any) -> dict[str, Any]:
    return {path: each for path, each in find_owners(walk(state)) if is_optimizer(each)}


def _parts_of(value: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the items of short containers. A long one holds data, and would be slow to search at every step."""
    if depth and isinstance(value, dict | list | tuple) and len(value) <= _MOST_PARTS:
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts_of(each, f"{path}.{key}", depth - 1)
    else:
        yield path, value


def parameters_of(value: Any) -> Iterable[Any]:
    if is_optimizer(value):
        return [tensor for group in value.param_groups for tensor in group["params"]]
    if is_module(value):
        return list(value.parameters())
    return [value] if is_tensor(value) and value.requires_grad and value.is_leaf else []


def gradient_of(parameter: Any) -> tuple[Any, int]:
    """Return a parameter's gradient as it travels: dense, with its number of sparse dimensions."""
    gradient = parameter.grad.detach()
    return (dtensors.to_plain(gradient), 0) if is_dense(gradient) else (gradient.to_dense(), gradient.sparse_dim())


def set_gradient(parameter: Any, given: tuple[Any, int] | None) -> None:
    if given is None:
        parameter.grad = None
    else:
        gradient = dtensors.from_plain(given[0]).to(parameter.device)
        parameter.grad = gradient.to_sparse(given[1]) if given[1] else gradient


class Gradients:
    """Knows from step to step which gradients are spent."""

    def __init__(self) -> None:
        self._marks: dict[int, object] = {}  # of the large parameters, by id, when the last step was committed
        self._carried: bool | None = None  # whether the program adds to earlier steps' gradients, once that is seen

    def on_commit(self, parameters: Iterable[Any]) -> None:
        # FSDP2 adds to a DTensor's gradient unseen by any hook, so that never counts as spent.
        watched = (each for each in parameters if each.grad is not None and not is_dtensor(each))
        self._marks = {id(each): mark_of(each) for each in watched if is_large(each)}

    def note_carrying(self, carried: bool) -> None:
        """Note whether the program has added to an earlier step's gradient, or dropped a spent one."""
        self._carried = self._carried or carried

    def is_spent(self, parameter: Any) -> bool:
        """Whether a gradient has been applied. A no holds until the next commit: the job may itself write meanwhile."""
        mark = None if self._carried or not is_dense(parameter.grad) else self._marks.get(id(parameter))
        if not (spent := mark is not None and mark != mark_of(parameter)):
            self._marks.pop(id(parameter), None)
        return spent

    def read(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Return those that the next step may add to."""
        return {
            name: gradient_of(each)
            for name, each in parameters.items()
            if each.grad is not None and (not self.is_spent(each) or self._carried is None)
        }

    def fill(self, parameters: dict[str, Any], given: dict[str, Any]) -> None:
        self._marks = {}
        for name, parameter in parameters.items():
            set_gradient(parameter, given.get(name))
            if parameter.grad is not None:
                parameter.grad = copy_of(parameter.grad)


class GradientSnapshot:
    """The gradients before a step. It holds no reference to a spent one, which `zero_grad()` is about to free."""

    def __init__(self, gradients: Gradients, parameters: Iterable[Any]) -> None:
        self._gradients = gradients
        self._copies: list[tuple[Any, Any]] = []  # None for a gradient that is to be dropped
        self._zeroed: list[Any] = []
        self._hooks: dict[int, Any] = {}  # until backward() reaches the parameter
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                self._copies.append((parameter, None))
            elif not gradients.is_spent(parameter):
                self._copies.append((parameter, copy_of(gradient)))
                if not is_dtensor(gradient) and is_large(gradient) and not gradients._carried:
                    self._hook(parameter, self._on_unspent_reached)
            elif gradient.is_cpu and not any(sample_of(gradient)):
                self._zeroed.append(parameter)
                gradients.note_carrying(carried=False)
            else:
                self._hook(parameter, self._on_spent_reached)

    def _hook(self, parameter: Any, function: Callable[[Any], None]) -> None:
        """Call the function once, just before `backward()` adds to the parameter's gradient."""

        def on_reached(_: Any) -> None:
            self._hooks.pop(id(parameter)).remove()
            function(parameter)

        if parameter.requires_grad:
            self._hooks[id(parameter)] = parameter.register_hook(on_reached)

    def _on_unspent_reached(self, parameter: Any) -> None:
        if parameter.grad is not None and parameter.grad.any():
            self._gradients.note_carrying(carried=True)

    def _on_spent_reached(self, parameter: Any) -> None:
        carried = parameter.grad is not None and any(sample_of(parameter.grad))
        self._gradients.note_carrying(carried)
        self._copies.append((parameter, copy_of(parameter.grad) if carried else None))

    def release(self) -> None:
        """Remove the hooks, once the step's block has ended."""
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def restore(self) -> None:
        for parameter, copy in self._copies:
            parameter.grad = None if copy is None else copy_of(copy)
        for parameter in self._zeroed:
            if parameter.grad is not None:
                parameter.grad.detach().zero_()
