"""One event queue that tells another when it has something to take."""

import weakref
from concurrent.futures import ThreadPoolExecutor

from aiocoll._engine import EventQueue


class Entry:
    pass


def test_a_relay_tells_once_and_then_lets_go_of_its_entry():
    source, target, entry = EventQueue(), EventQueue(), Entry()
    source.relay_once(target, entry)
    assert target.take(0) == []
    source.interrupt()
    assert [event.entry for event in target.take(0)] == [entry]
    source.take(0)
    source.interrupt()
    assert target.take(0) == []
    reference = weakref.ref(entry)
    del entry
    assert reference() is None


def test_no_event_is_missed_whether_it_comes_before_or_after_the_relay():
    sources, target, told = [EventQueue() for _ in range(2000)], EventQueue(), []
    with ThreadPoolExecutor(2) as pool:
        for number, source in enumerate(sources):
            pool.submit(source.interrupt)
            source.relay_once(target, number)
    while events := target.take(0):
        told += [event.entry for event in events]
    assert sorted(told) == list(range(len(sources)))
