"""What the code between two loops had done to the state when the job saved.

A resumed program runs all of that code again, since it cannot start half way. The values that the code had already
changed are then set back to the checkpoint's, so that each change counts once.
"""

import bisect
import copy
from collections.abc import Iterator
from typing import Any, TypeAlias

Keys: TypeAlias = tuple[Any, ...]  # a way down through dicts


def find_edits(tree: Any, before: dict[str, int], now: dict[str, int]) -> list[Keys]:
    """Return the keys of what has changed, given the digests of the leaves `before` and `now`."""
    changed = sorted({path for path, _ in before.items() ^ now.items()})

    def search(value: Any, path: str, keys: Keys) -> Iterator[Keys]:
        at = bisect.bisect_left(changed, path)
        if at == len(changed) or not changed[at].startswith(path):
            return
        if isinstance(value, dict) and changed[at] != path:
            for key, each in value.items():
                yield from search(each, f"{path}[{key!r}]", (*keys, key))
        else:
            yield keys

    return list(search(tree, "state", ()))


def copy_edits(tree: Any, edits: list[Keys]) -> dict[Keys, Any]:
    values = {}
    for keys in edits:
        value = tree
        for key in keys:
            value = value[key]
        values[keys] = copy.deepcopy(value)
    return values


def with_value(tree: Any, keys: Keys, value: Any) -> Any:
    """Return the tree with `value` at `keys`. Dicts on the way are copied, since they may be an object's own."""
    if not keys:
        return value
    tree = copy.copy(tree) if isinstance(tree, dict) else {}
    tree[keys[0]] = with_value(tree.get(keys[0]), keys[1:], value)
    return tree
