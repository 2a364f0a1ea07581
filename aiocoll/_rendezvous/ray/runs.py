"""Tells apart the elastic jobs that follow each other under one name. No I/O.

Ray may start a task long after it was submitted, and may start it again. So a task belongs to the run that had not
finished when it was submitted, unless an earlier task of its actor is for that one.
"""

import bisect

import msgspec


class Runs(msgspec.Struct):
    """The runs of one name, numbered from 0."""

    ends: list[float] = []  # when each has finished
    tasks: dict[str, int] = {}  # the run that each task first came for

    @property
    def current(self) -> int:
        return len(self.ends)

    def needs_time(self, task: str, earliest: int) -> bool:
        """Whether the task's run depends on when it was submitted."""
        return earliest < self.current and task not in self.tasks

    def assign(self, task: str, earliest: int, submitted: float) -> int:
        """Return the task's first run. For a new task that is not before the `earliest`."""
        return self.tasks.setdefault(task, max(earliest, bisect.bisect(self.ends, submitted)))

    def finish(self, run: int, now: float) -> None:
        if run == self.current:
            self.ends.append(now)


def run_name(name: str, run: int) -> str:
    """Return the name by which the store knows a run."""
    return f"{name}/run-{run + 1}" if run else name
