"""Raises `KeyboardInterrupt` before a chosen bytecode, so that a test can try Ctrl-C at every point of a call."""

import collections
import contextlib
import dis
import functools
import random
import sys
from pathlib import Path

import aiocoll

PACKAGE = str(Path(aiocoll.__file__).parent)


@functools.cache
def uninterruptible(code):
    """The offsets between a `with` block and its `__exit__`, where Python runs no signal handler."""
    steps, offsets = list(dis.get_instructions(code)), set()
    for at in range(len(steps)):
        if [(step.opname, step.argval) for step in steps[at : at + 3]] == [("LOAD_CONST", None)] * 3:
            first, last = at, at + 3
            while steps[first - 1].opname in ("SWAP", "NOP", "POP_EXCEPT"):
                first -= 1
            while steps[last].opname == "PRECALL":
                last += 1
            offsets |= {step.offset for step in steps[first : last + 1]}
    return offsets


class Alarm(Exception):
    """What a signal's handler may raise in its place."""


INTERRUPTS = KeyboardInterrupt, Alarm


class Interrupter:
    """Counts the points that this thread passes in `files`, and raises at the `visit`th pass of `point`.

    `cues` maps a function's name to what is to happen as it is first entered, such as a peer's call.
    """

    def __init__(self, files, point=None, visit=1, kind=KeyboardInterrupt):
        self.files, self.point, self.visit, self.kind = files, point, visit, kind
        self.visits, self.fired, self.cues = collections.Counter(), False, {}

    @contextlib.contextmanager
    def armed(self, **cues):
        """Python stops tracing at the interrupt, and the interrupt ends here."""
        self.cues |= cues
        sys._getframe().f_trace_opcodes = True  # from 3.12, no frame's are traced unless one's were at this moment
        sys.settrace(None if self.fired else self._on_call)
        try:
            yield
        except INTERRUPTS:
            assert self.fired
        finally:
            sys.settrace(None)

    def _on_call(self, frame, event, _):
        code = frame.f_code
        if not code.co_filename.startswith(self.files):
            return None
        self.cues.pop(code.co_name, lambda: None)()
        if self.point and self.point[0] is not code:
            return None
        frame.f_trace, frame.f_trace_opcodes = self._on_step, True
        return self._on_step

    def _on_step(self, frame, event, _):
        if event == "opcode" and frame.f_lasti not in uninterruptible(frame.f_code):
            self.visits[point := (frame.f_code, frame.f_lasti)] += 1
            if point == self.point and self.visits[point] == self.visit:
                self.fired = True
                raise self.kind
        return self._on_step

    def __str__(self):
        if not self.point:
            return "with no interrupt"
        code, offset = self.point
        line = next(line for start, end, line in code.co_lines() if start <= offset < end)
        return f"interrupted in {code.co_qualname} ({code.co_filename}:{line}, offset {offset}, visit {self.visit})"


def at_every_point(trial, seed, files=(PACKAGE,), kind=KeyboardInterrupt):
    """Run `trial(interrupter)` once for each point that it passes. Of several passes, the seed picks one."""
    rng, fired = random.Random(seed), 0
    trial(Interrupter(files))  # so that what is done once, such as an import, is over
    trial(survey := Interrupter(files))
    for point, visits in survey.visits.items():
        for visit in sorted({rng.randint(1, visits), 1}, reverse=True):  # this time there may be fewer passes
            interrupter = Interrupter(files, point, visit, kind)
            try:
                trial(interrupter)
            except BaseException as error:
                error.add_note(str(interrupter))
                raise
            if interrupter.fired:
                break
        fired += interrupter.fired
    assert fired >= 0.7 * len(survey.visits) > 0  # which way a race goes decides whether a few points are reached
