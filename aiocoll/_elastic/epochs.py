"""Which batch of a data set each step has. The job notes that, so that a newcomer or a resumed program agrees."""

from typing import NamedTuple

from .attempts import Attempts

_NOTE = "batches"


class _Run(NamedTuple):
    """Consecutive steps over one data set."""

    settings: str  # all that decides its batches
    first_step: int
    offset: int  # a step's number, less its batch's over all epochs
    batches: int  # at which it was to end


def find_offset(job: Attempts, settings: str, batches: int) -> int:
    """Return the offset for a loop that goes on until so many batches with these settings are done, over all epochs."""
    copy, step = job.copy, job.copy.step
    runs = [_Run(*each) for each in copy.notes.get(_NOTE, ())]
    own = [index for index, run in enumerate(runs) if run.settings == settings]
    if copy.replaying and (earlier := [runs[index] for index in own if runs[index].batches >= batches]):
        return earlier[0].offset
    if own:
        run, following = runs[own[-1]], runs[own[-1] + 1 :]
        done = min(run.batches, (following[0].first_step if following else step) - run.offset)
    elif runs and (copy.replaying or not job.coordinator.has_looped):
        raise ValueError(
            f"the job has reached step {step} with {runs[-1].settings}, and this rank has {settings}. Samples would "
            "be repeated or left out: keep those settings, or load the state into a new job."
        )
    else:
        done = 0 if job.coordinator.has_looped else step  # the program may have set job.step
    if own and done >= batches > 0:
        raise RuntimeError(
            "batches() has no batch left, since an earlier loop has taken these epochs. Give it all the epochs, and "
            "use step.ends_epoch; or the epoch to end at, as in epochs=epoch + 1. To evaluate, use a DataLoader."
        )
    if own and runs[-1].settings == settings and runs[-1].offset == step - done:
        runs[-1] = runs[-1]._replace(batches=batches)
    else:
        runs.append(_Run(settings, step, step - done, batches))
    copy.notes[_NOTE] = [list(run) for run in runs]
    return step - done
