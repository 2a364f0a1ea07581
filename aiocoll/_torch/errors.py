"""Programs written for Gloo catch `RuntimeError`, so what the backend raises is a `DistBackendError` as well."""

import functools
from typing import Any

from torch.distributed import DistBackendError


def as_torchs(error: Exception) -> Exception:
    """The same error, of a class that derives from both its own and torch's."""
    if isinstance(error, RuntimeError):
        return error
    twin = (kind := _joint_class(type(error))).__new__(kind, *error.args)
    twin.args, twin.__cause__ = error.args, error.__cause__
    vars(twin).update(vars(error), _original=error)
    if isinstance(error, OSError) and error.errno is not None:
        OSError.__init__(twin, *error.args)
    return twin.with_traceback(error.__traceback__)


@functools.cache
def _joint_class(ours: type[Exception]) -> Any:
    def reduce(twin: Any) -> tuple[Any, ...]:  # pickle could not find the class by its name
        return as_torchs, (twin._original,)

    return type(ours.__name__, (ours, DistBackendError), {"__module__": ours.__module__, "__reduce__": reduce})
