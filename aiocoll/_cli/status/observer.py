"""Finds the stores that `aiocoll status` is to ask, and asks them."""

import asyncio
import math
import time

from ..._base.values import printable
from ..._diagnostics.overview import Overview, Report
from ..._net.addresses import show
from ..._net.bookmarks import StoreAccess, bookmarked_stores
from ..._net.credentials import find_credentials
from ..._runtime.inquiry import Inquiry
from ...errors import Error

_SEARCH_EVERY = 10.0  # while all goes well, since that reads the descriptors of all the user's processes
_NONE_HERE = (
    "this user has no job on this machine. For one on another machine or in a container, run this there, or give its "
    "store's HOST:PORT."
)


class Observer:
    def __init__(self, address: tuple[str, int] | None, name: str | None, timeout: float) -> None:
        self._address, self._name, self._timeout = address, name, timeout
        self._stores = [StoreAccess(*address, find_credentials())] if address else []
        self._next_search = math.inf if address else 0.0
        self.has_reached_store = False

    @property
    def absence(self) -> str:
        """What to say if the stores have nothing to show."""
        job = "job" if self._name is None else f"job named {self._name!r}"
        where = f"at {show(*self._address)}" if self._address else "on this machine"
        return f"No {job} has formed {where}: its ranks have not called init, or have left."

    async def look(self) -> Report:
        if time.monotonic() >= self._next_search:
            self._stores, self._next_search = bookmarked_stores(), time.monotonic() + _SEARCH_EVERY
        inquiry, errors = Inquiry(self._name, self._timeout), []

        async def ask(store: StoreAccess) -> list[Overview]:
            try:
                return await inquiry.ask_store(store)
            except Error as error:
                errors.append(printable(str(error)))
                return []

        found = [each for overviews in await asyncio.gather(*map(ask, self._stores)) for each in overviews]
        self.has_reached_store = len(errors) < len(self._stores)
        if (errors or not found) and not self._address:
            self._next_search = 0.0
        jobs, pools = ([each for each in found if each.kind == kind] for kind in ("job", "pool"))
        return Report(time=time.time(), jobs=jobs, pools=pools, errors=errors if self._stores else [_NONE_HERE])
