"""Groups of some of a pool's members."""

import asyncio

import numpy as np
import pytest
from control_support import until

import aiocoll
from aiocoll._pool.groups import _own_tag
from aiocoll._store import server


async def test_a_group_has_the_members_in_the_order_given(enter, transport):
    a, b, c, outsider = [await enter(role, transport=transport) for role in "abcd"]
    for members in ([c.me, a.me, b.me], {b.me.id, c.me.id, a.me.id}):
        groups = await asyncio.gather(*(each.group(members) for each in (a, b, c)))
        expected = (c.me, a.me, b.me) if isinstance(members, list) else (a.me, b.me, c.me)
        assert all(group.members == expected for group in groups)
        assert [group.members[group.rank] for group in groups] == [a.me, b.me, c.me]
        assert await asyncio.gather(*(group.all_reduce(np.ones(1), key="r") for group in groups)) == [3] * 3
    with pytest.raises(ValueError, match="only they call"):
        await outsider.group([a.me])
    with pytest.raises(ValueError, match="twice"):
        await a.group([a.me, a.me])
    assert (await a.group([a.me])).size == 1


async def test_a_member_whose_message_outruns_the_stores_news_has_not_left(enter, monkeypatch):
    monkeypatch.setattr(server, "_NEWS_DELAY", 600)
    host, guest = await enter(), await enter()
    _, (sender, _) = await asyncio.gather(guest.send(None, host.me), host.recv())
    assert sender not in host.members()
    groups = await asyncio.gather(host.group([host.me, sender]), guest.group([host.me, guest.me]))
    assert await asyncio.gather(*(group.all_reduce(1) for group in groups)) == [2, 2]


async def test_a_group_that_breaks_harms_nothing_else_and_can_recover(enter):
    a, b, c = await enter(), await enter(), await enter()
    members = [a.me, b.me, c.me]
    first, second = zip(*await asyncio.gather(*(two_groups(each, members) for each in (a, b, c))), strict=True)
    first[0].abort()
    assert await asyncio.gather(*(group.all_reduce(1) for group in second)) == [3] * 3
    assert (await asyncio.gather(a.send(1, b.me), b.recv()))[1] == (a.me, 1)
    await c.close(timeout=0)
    recovered = await asyncio.gather(first[0].recover(), first[1].recover())
    assert await asyncio.gather(*(group.all_reduce(1) for group in recovered)) == [2, 2]
    await asyncio.gather(*(group.close() for group in (*first[:2], *second[:2])))
    assert (await asyncio.gather(b.send(2, a.me), a.recv()))[1] == (b.me, 2)


def two_groups(pool, members):
    return asyncio.gather(pool.group(members), pool.group(members))


async def test_a_member_that_leaves_fails_the_group_that_waits_for_it(enter):
    a, b, c = await enter(), await enter(), await enter()
    calls = [asyncio.create_task(each.group([a.me, b.me, c.me])) for each in (a, b)]
    await until(lambda: len(a._runtime.groups) == 2)
    await c.close()
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, aiocoll.GroupError) and str(c.me.id) in str(error)


@pytest.mark.parametrize("quitter", [0, 1])
async def test_a_member_that_gives_up_tells_the_others_and_all_can_try_again(enter, quitter):
    pools = [await enter() for _ in range(3)]
    members = [each.me for each in pools]
    calls = [asyncio.create_task(each.group(members)) for each in pools[:2]]
    await until(lambda: any(peer.outbox.commits[0] for peer in pools[0]._office._by_id.values()))
    await asyncio.gather(pools[0].send(0, members[1]), pools[1].recv())
    calls[quitter].cancel()
    with pytest.raises(aiocoll.AbortedError, match=f"member {members[quitter].id}.*cancelled"):
        await calls[1 - quitter]
    assert [group.size for group in await asyncio.gather(*(each.group(members) for each in pools))] == [3] * 3


async def test_an_invitation_that_was_called_off_does_not_spoil_the_next_group(enter):
    a, b = await enter(), await enter()
    members, tag = [a.me, b.me], _own_tag([a.me.id, b.me.id])
    await asyncio.gather(a.send(0, b.me), b.recv())
    first = asyncio.create_task(a.group(members))
    await until(lambda: tag in b._office._inbox._lines)
    given_up = asyncio.create_task(b.group(members))
    while not a._office._by_id[b.me.id].outbox.commits[0] > 1:
        await asyncio.sleep(0)
    given_up.cancel(), first.cancel()
    await asyncio.wait([first, given_up])
    await asyncio.gather(a.send(0, b.me), b.recv())
    assert [group.size for group in await asyncio.gather(a.group(members), b.group(members))] == [2, 2]


async def test_a_member_that_never_calls_is_named(enter):
    a, b = await enter(), await enter("absent")
    with pytest.raises(aiocoll.InitTimeoutError, match=r"role absent.* did not call group") as caught:
        await a.group([a.me, b.me], timeout=0.2)
    assert caught.value.missing == [b.me.id]


async def test_members_in_different_orders_are_refused(enter):
    a, b = await enter(), await enter()
    for error in await asyncio.gather(a.group([a.me, b.me]), b.group([b.me, a.me]), return_exceptions=True):
        assert isinstance(error, aiocoll.GroupError) and "another order" in str(error)
