import asyncio
import json

import pytest

import aiocoll

dist = pytest.importorskip("torch.distributed")
from aiocoll._api import embedded  # noqa: E402
from aiocoll._rendezvous import foreign_store  # noqa: E402


async def test_rank_0_listens_only_where_the_others_come_from(monkeypatch):
    here, neighbour, stranger = ["a", "localhost"], ["a", "127.0.0.3"], ["b", "127.0.0.2"]
    assert await foreign_store._address([here, neighbour]) == ("127.0.0.1", "127.0.0.1")
    assert await foreign_store._address([here, neighbour, stranger]) == ("127.0.0.2", "127.0.0.2")
    monkeypatch.setenv("AIOCOLL_INTERFACE", "127.0.0.4")
    assert await foreign_store._address([here, stranger]) == ("127.0.0.4", "127.0.0.4")


def token_of_a_group(store):
    group = embedded.enter(store, None, 0, 1, 30, False)
    group.close()
    assert store.num_keys() == 0
    return group._runtime.credentials.token


def test_a_group_has_the_users_token_or_else_one_of_its_own_and_leaves_no_key(monkeypatch):
    store = dist.HashStore()
    assert len({token_of_a_group(store), token_of_a_group(store)} - {None}) == 2
    monkeypatch.setenv("AIOCOLL_TOKEN", "ours")
    assert token_of_a_group(store) == "ours"


async def test_a_notice_that_leads_to_another_jobs_store_is_not_followed(monkeypatch, port):
    monkeypatch.setenv("AIOCOLL_TOKEN", "shared")
    (store := dist.HashStore()).set("aiocoll/store", json.dumps(["old", "127.0.0.1", port, "a dead store's id"]))
    async with aiocoll.serve_store("127.0.0.1", port):
        with pytest.raises(aiocoll.InitTimeoutError, match="another job's store"):
            await asyncio.to_thread(embedded.enter, store, None, 1, 2, 0.1, False)
