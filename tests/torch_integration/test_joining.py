import asyncio
import json

import pytest

import aiocoll

dist = pytest.importorskip("torch.distributed")
from aiocoll._api import embedded  # noqa: E402
from aiocoll._rendezvous.foreign_store import Place, choose_address  # noqa: E402


async def test_rank_0_listens_only_where_the_others_come_from(monkeypatch):
    here, neighbour, stranger = Place("a", "localhost"), Place("a", "127.0.0.3"), Place("b", "127.0.0.2")
    assert await choose_address([here, neighbour]) == ("127.0.0.1", "127.0.0.1")
    assert await choose_address([here, neighbour, stranger]) == ("127.0.0.2", "127.0.0.2")
    monkeypatch.setenv("AIOCOLL_INTERFACE", "127.0.0.4")
    assert await choose_address([here, stranger]) == ("127.0.0.4", "127.0.0.4")


def test_one_foreign_store_serves_group_after_group():
    store = dist.HashStore()
    for _ in range(3):
        embedded.enter(store, None, 0, [0], 30, False).close()
        assert store.num_keys() == 1


async def test_a_notice_that_leads_to_another_jobs_store_is_not_followed(monkeypatch, port):
    monkeypatch.setenv("AIOCOLL_TOKEN", "shared")
    (store := dist.HashStore()).set("aiocoll/store", json.dumps(["127.0.0.1", port, "a dead store's id"]))
    async with aiocoll.serve_store("127.0.0.1", port):
        with pytest.raises(aiocoll.InitTimeoutError, match="another job's store"):
            await asyncio.to_thread(embedded.enter, store, None, 1, [0, 1], 0.5, False)
