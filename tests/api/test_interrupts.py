"""Ctrl-C at any bytecode of starting, waiting for or ending a call leaves nothing running, and loses no message."""

import asyncio
import contextlib
import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from control_support import spin_until
from example_backend import StoreBackend
from interrupting import INTERRUPTS, PACKAGE, Alarm, at_every_point

import aiocoll
from aiocoll.testing import ranks

UNTOUCHED = -1.0


class Pair:
    """Two ranks on a loop that the test runs. A broken pair is replaced, and the peer calls from a thread."""

    def __init__(self, **options):
        self.loop, self.thread = asyncio.new_event_loop(), ThreadPoolExecutor(1)
        self.run, self._stack = self.loop.run_until_complete, contextlib.AsyncExitStack()
        self._worlds = self.run(self._stack.enter_async_context(ranks(2, **options)))
        self.group, self.peer = self.on_both(world.dup() for world in self._worlds)

    def on_both(self, awaitables):
        return self.run(asyncio.gather(*(asyncio.ensure_future(each, loop=self.loop) for each in awaitables)))

    def renew(self):
        self.on_both(group.close(timeout=0) for group in (self.group, self.peer))
        self.group, self.peer = self.on_both(world.dup() for world in self._worlds)

    def close(self):
        self.run(self._stack.aclose())
        self.thread.shutdown()
        self.loop.close()

    def once(self, function):
        """A function that has the peer run `function` the first time, and gives its future each time."""
        futures = []
        return lambda: (futures or futures.append(self.thread.submit(function)) or futures)[0]

    def run_through_interrupt(self, coroutine, interrupter, **cues):
        ended, task = [], self.loop.create_task(asyncio.wait_for(coroutine, 30))
        task.add_done_callback(lambda _: (ended.append(True), self.loop.stop()))
        with interrupter.armed(**cues):
            self.loop.run_forever()
        if not ended:
            self.loop.run_forever()
        task.result()

    def count(self, name):
        return self.group.stats()[f"calls_{name}"]


@pytest.fixture
def pair():
    with contextlib.closing(Pair()) as pair:
        yield pair


def swapped(values):
    """No call on such an array is a repeated one."""
    return np.array(values, np.dtype(float).newbyteorder())


def tensor(values):
    return pytest.importorskip("torch").tensor(values, dtype=float)


def plain(result):
    return result if isinstance(result, list) else result.tolist()


def assert_let_go(x):
    assert not hasattr(x, "untyped_storage") or x.untyped_storage().resizable()
    x[:] = UNTOUCHED


def blocking(pair, interrupter, call, cue):
    """Each way of waiting gives a list, which has the call's result unless the caller lost that to the interrupt."""
    results = []
    with interrupter.armed(wait=cue):
        results.append(call(pair.group.blocking))
    return results


def awaited(pair, interrupter, call, cue, cancel=False):
    """After an interrupt in the loop, that runs on."""
    works, results = [], []

    async def start_and_wait():
        with contextlib.suppress(*INTERRUPTS):
            works.append(call(pair.group))
        if not works:
            assert not pair.count("pending")
            return
        for _ in range(2 * cancel):  # the first may be interrupted
            with contextlib.suppress(*INTERRUPTS):
                works[0].cancel()
        for _ in range(2 * pair.group._core.counters()["calls_pending"]):  # so that the loop looks before the await
            await asyncio.sleep(0)
        cue()
        with contextlib.suppress(asyncio.CancelledError):
            try:
                results.append(await works[0])
            except INTERRUPTS:  # which has cancelled a receive, and left any other call running
                results.append(await works[0])

    pair.run_through_interrupt(start_and_wait(), interrupter)
    return results


def cancelled(pair, interrupter, call, cue):
    return awaited(pair, interrupter, call, cue, cancel=True)


WAYS = [blocking, awaited, cancelled]
RECEIVES = {
    "array": ("", np.array),
    "swapped": ("", swapped),
    "tensor": ("", tensor),
    "object": ("_object", np.array),
    "state": ("_state", np.array),
}


@pytest.mark.parametrize(
    ("kind", "message"),  # a repeated call whose message waits runs no bytecode of ours
    [*((kind, "comes later") for kind in RECEIVES), *((kind, "waits") for kind in ("swapped", "object", "state"))],
)
@pytest.mark.parametrize("way", WAYS)
def test_a_receive_gives_its_message_or_leaves_it_for_the_next(pair, way, kind, message):
    at_every_point(receive_trial(pair, way, kind, message), seed=0)


@pytest.mark.parametrize("kind", ["array", "object", "state"])
@pytest.mark.parametrize("way", [blocking, awaited])
def test_so_it_does_whatever_a_signals_handler_raises(pair, way, kind):
    at_every_point(receive_trial(pair, way, kind, "comes later"), seed=0, kind=Alarm)


def test_a_handlers_own_call_is_not_undone_with_the_one_that_it_interrupts(pair):
    def handler(*_):
        got.append(pair.group.blocking.recv_object(1))
        raise Alarm

    def signal_once_it_waits():
        spin_until(lambda: pair.count("pending"))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    got, previous = [], signal.signal(signal.SIGUSR1, handler)
    try:
        for number in range(2):
            pair.peer.blocking.send_object(number, 0)
        with pytest.raises(Alarm):
            pair.thread.submit(signal_once_it_waits)
            pair.group.blocking.recv_object(1, tag=1)
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert [*got, pair.group.blocking.recv_object(1, timeout=30)] == [0, 1]


def receive_trial(pair, way, kind, message):
    suffix, make = RECEIVES[kind]
    send = getattr(pair.peer.blocking, f"send{suffix}")

    def receive(calls, x):
        return getattr(calls, f"recv{suffix}")(*[x] * (not suffix), 1, timeout=30)

    def trial(interrupter):
        x, sent = make([0.0, 0.0]), pair.once(lambda: [send(np.full(2, number), 0) for number in (1.0, 2.0)])
        if message == "waits":
            sent().result()
            pair.group.blocking.probe()
        got = [each.tolist() for each in way(pair, interrupter, lambda calls: receive(calls, x), sent)]
        assert not pair.count("pending")
        assert_let_go(x)
        sent().result()
        got += [receive(pair.group.blocking, np.zeros(2)).tolist() for _ in range(2 - len(got))]
        assert got == [[1, 1], [2, 2]] and x.tolist() == [UNTOUCHED] * 2

    return trial


@pytest.mark.parametrize("way", WAYS)
def test_a_probe_reports_its_message_or_leaves_it_for_the_next(pair, way):
    def trial(interrupter):
        sent = pair.once(lambda: pair.peer.blocking.send_object(None, 0))
        found = way(pair, interrupter, lambda calls: calls.probe(), sent)
        assert not pair.count("pending")
        sent().result()
        assert (found or [pair.group.blocking.probe(timeout=30)]) == [1]
        pair.group.blocking.recv_object(1)

    at_every_point(trial, seed=1)


CALLS = {
    "all_reduce": (np.array, lambda calls, x: calls.all_reduce(x), [2, 4]),
    "swapped": (swapped, lambda calls, x: calls.all_reduce(x), [2, 4]),
    "tensor": (tensor, lambda calls, x: calls.all_reduce(x), [2, 4]),
    "object": (np.array, lambda calls, x: calls.all_gather_object(x.tolist()), [[1, 2]] * 2),
    "state": (np.array, lambda calls, x: calls.broadcast_state(x, 0), [1, 2]),
}


def collective_trial(pair, way, name):
    make, call, expected = CALLS[name]

    def trial(interrupter):
        x, started = make([1.0, 2.0]), pair.count("started")
        peers = pair.once(lambda: call(pair.peer.blocking, np.array([1.0, 2.0])))
        results = way(pair, interrupter, lambda calls: call(calls, x), peers)
        assert not pair.count("pending") and all(plain(each) == expected for each in results)
        assert_let_go(x)
        if pair.count("started") == started:
            return
        try:
            assert plain(peers().result()) == expected
        except aiocoll.AbortedError as error:
            assert not results and "was cancelled" in str(error)
        assert x.tolist() == [UNTOUCHED] * 2
        if pair.count("failed"):
            pair.renew()
            prime(pair, name)

    prime(pair, name)
    return trial


def prime(pair, name):
    make, call, _ = CALLS[name]
    peers = pair.thread.submit(call, pair.peer.blocking, np.array([1.0, 2.0]))
    call(pair.group.blocking, make([1.0, 2.0]))
    peers.result()


@pytest.mark.parametrize(("way", "name"), [*itertools.product([blocking, awaited], CALLS), (cancelled, "all_reduce")])
def test_a_collective_has_ended_or_broken_the_group_when_the_interrupt_is_raised(pair, way, name):
    at_every_point(collective_trial(pair, way, name), seed=2)


def test_so_has_one_on_a_backend():
    with contextlib.closing(Pair(backend=StoreBackend)) as pair:
        at_every_point(collective_trial(pair, blocking, "all_reduce"), seed=3)


def test_a_large_send_has_been_read_or_has_broken_the_group(pair):
    def trial(interrupter):
        x, started = np.ones(1 << 18), pair.count("started")
        received = pair.once(lambda: pair.peer.blocking.recv(np.empty_like(x), 0))
        results = blocking(pair, interrupter, lambda calls: calls.send(x, 1), received)
        assert not pair.count("pending")
        x[:] = UNTOUCHED
        if pair.count("failed"):
            assert not results and isinstance(received().exception(), aiocoll.AbortedError | None)
            pair.renew()
        elif pair.count("started") > started:
            assert (received().result() == 1).all()

    at_every_point(trial, seed=4)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
def test_gradients_are_not_written_once_their_averager_is_closed(pair):
    torch = pytest.importorskip("torch")
    from aiocoll.torch import average_gradients

    async def train(model, averager):
        model(torch.ones(2)).sum().backward()
        await averager.wait()

    def trial(interrupter):
        models = [torch.nn.Linear(2, 1) for _ in range(2)]
        openings = [
            average_gradients(*each, bucket_bytes=1) for each in zip((pair.group, pair.peer), models, strict=True)
        ]
        ours, theirs = pair.on_both(openings)

        files, interrupter.files = interrupter.files, ()  # entering and closing are no calls

        async def rank():
            with contextlib.suppress(*INTERRUPTS):
                async with ours:
                    try:
                        interrupter.files = files
                        await train(models[0], ours)
                        assert models[0].weight.grad.tolist() == [[1, 1]]
                    finally:
                        interrupter.files = ()

        peers = pair.once(lambda: asyncio.run(train(models[1], theirs)))
        pair.run_through_interrupt(rank(), interrupter, until_ended=peers)
        gradients = [each.grad for each in models[0].parameters() if each.grad is not None]
        assert all(type(each) is torch.Tensor for each in gradients)
        for each in gradients:
            assert_let_go(each)
        assert isinstance(peers().exception(), aiocoll.GroupError | None)
        pair.run(theirs.close())
        assert all((each == UNTOUCHED).all() for each in gradients)

    at_every_point(trial, seed=5, files=(f"{PACKAGE}/_torch", f"{PACKAGE}/_api"))


def test_a_signal_during_a_receive_that_ends_on_the_spot_loses_no_message(pair):
    """A real one, which Python would raise only once the call had returned."""
    x, sent, got = np.zeros(1 << 13), 0, []
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-6, 20e-6, 1000):
            pair.group.blocking.send(np.full(len(x), float(sent)), 0)
            sent += 1
            with contextlib.suppress(*INTERRUPTS):
                signal.setitimer(signal.ITIMER_REAL, delay)
                got.extend(map(pair.group.blocking.recv, [x], [0]))  # so that no bytecode comes before it is kept
                while True:
                    time.sleep(0)
            assert not pair.count("pending")
            if len(got) < sent:
                got.append(pair.group.blocking.recv(x, 0, timeout=30))
            assert x[0] == sent - 1
    finally:
        signal.signal(signal.SIGALRM, previous)
