"""Runs the membership protocol through seeded schedules of faults, at 2 to 16 simulated ranks.

    python tests/simulate.py --schedules 100000
    python tests/simulate.py --schedules 100000 --entering
    python tests/simulate.py --first 4711 --schedules 1 --events
    python tests/simulate.py --costs

A failure prints its events and its seed, and the status is then 1.
"""

import argparse
import collections
import concurrent.futures
import functools
import sys

from membership.simulator.checks import Violation
from membership.simulator.costs import costs
from membership.simulator.entering import EnteringWorld
from membership.simulator.world import World, explore

BATCH = 500


def print_costs(sizes=(16, 256, 4096)):
    columns = [costs(size) for size in sizes]
    print(f"| rounds; bytes that a rank sends, mean / most | {' | '.join(f'{size:,} ranks' for size in sizes)} |")
    print(f"|---|{'--:|' * len(sizes)}")
    for name in columns[0]:
        print(f"| {name} | {' | '.join('{}; {:,} / {:,}'.format(*column[name]) for column in columns)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0, help="the first schedule's seed")
    parser.add_argument("--events", action="store_true", help="print the first schedule's events, even if it passes")
    parser.add_argument("--workers", action="store_true", help="half of the ranks do not vote, and some resign")
    parser.add_argument("--entering", action="store_true", help="processes enter through a store, which has faults too")
    parser.add_argument("--costs", action="store_true", help="print what each call sends, instead")
    options = parser.parse_args()
    if options.costs:
        return print_costs()
    kind = EnteringWorld if options.entering else World
    seeds, seen = range(options.first, options.first + options.schedules), collections.Counter()
    batches = (seeds[at : at + BATCH] for at in range(0, len(seeds), BATCH))
    with concurrent.futures.ProcessPoolExecutor() as pool:
        try:
            for counts in pool.map(functools.partial(explore, kind=kind, workers=options.workers), batches):
                seen += counts
        except Violation as violation:
            pool.shutdown(cancel_futures=True)
            print(violation)
            return 1
    if options.events:
        kind(options.first, log := [], workers=options.workers).run()
        print(*log, sep="\n")
    print(
        f"no violation in {len(seeds):,} schedules:", *(f"{what}: {seen[what]:,}" for what in sorted(seen)), sep="\n  "
    )


if __name__ == "__main__":
    sys.exit(main())
