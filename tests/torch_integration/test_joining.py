import pytest

dist = pytest.importorskip("torch.distributed")
from aiocoll._api import embedded  # noqa: E402
from aiocoll._rendezvous import foreign_store  # noqa: E402


async def test_rank_0_listens_only_where_the_others_come_from(monkeypatch):
    here, neighbour, stranger = ["a", "localhost"], ["a", "127.0.0.3"], ["b", "127.0.0.2"]
    assert await foreign_store._address([here, neighbour]) == ("127.0.0.1", "127.0.0.1")
    assert await foreign_store._address([here, neighbour, stranger]) == ("127.0.0.2", "127.0.0.2")
    monkeypatch.setenv("AIOCOLL_INTERFACE", "127.0.0.4")
    assert await foreign_store._address([here, stranger]) == ("127.0.0.4", "127.0.0.4")


def test_each_group_has_a_token_of_its_own_and_leaves_no_key(monkeypatch):
    monkeypatch.setenv("AIOCOLL_TOKEN", "ours")
    store, tokens = dist.HashStore(), set()
    for _ in range(2):
        group = embedded.enter(store, None, 0, 1, 30, False)
        group.close()
        tokens.add(group._runtime.credentials.token)
        assert group._runtime.credentials.token.endswith("ours") and store.num_keys() == 0
    assert len(tokens) == 2
