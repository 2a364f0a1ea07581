"""Programs written for Gloo catch `RuntimeError`, so what the backend raises is a `DistBackendError` as well."""

import functools
from typing import Any

from torch.distributed import DistBackendError


def as_dist_error(error: Exception) -> Exception:
    """Return the same error, of a class that derives from both its own and torch's."""
    if isinstance(error, RuntimeError):
        return error
    own_class: Any = type(error)
    twin: Exception = _joint_class(own_class)(error)
    return twin.with_traceback(error.__traceback__)


@functools.cache
def _joint_class(own_class: Any) -> Any:
    class Joint(own_class, DistBackendError):  # type: ignore[misc]
        def __init__(self, original: Exception) -> None:
            built_in: Any = OSError if isinstance(original, OSError) else Exception  # our own take other arguments
            built_in.__init__(self, *original.args)
            self.__dict__.update(vars(original))
            self._original = original

        def __reduce__(self) -> tuple[Any, ...]:  # pickle could not find this class by its name
            return as_dist_error, (self._original,)

    Joint.__module__, Joint.__name__, Joint.__qualname__ = own_class.__module__, *[own_class.__name__] * 2
    return Joint
