"""Puts into words why a process is still waiting to enter a job."""

from .._base.values import name_ranks, printable
from .._store.registrations import EntryMode, Obstacle
from .launchers import JobAddress


def describe(obstacle: Obstacle, job: JobAddress, where: str) -> tuple[str, str]:
    """Return what the process waits for, and what to do about that."""
    the_job = f"job {obstacle.name!r}" if obstacle.name else "the job"
    shown = [repr(name) if name else "one with no name" for name in obstacle.others[:8]]
    others = f" The store's other jobs are: {', '.join(shown)}. To enter one, name it with job= or AIOCOLL_JOB."
    if obstacle.members and obstacle.is_queued:
        cause = f"nobody admitted this newcomer to {the_job} at {where}"
        advice = "Its ranks must call admit() or recover(), or in an elastic job come to their next step."
    elif obstacle.members:
        cause = f"{the_job} at {where} is already running, with {obstacle.members} of its members there"
        entry = (
            "call aiocoll.join() or aiocoll.elastic(), since init() only starts a job"
            if job.way is EntryMode.FOUND
            else "give all its processes one job=, or this one no rank: it stands in for no rank that the job has lost"
        )
        advice = f"To enter it, {entry}. To start another job, name that with job= or AIOCOLL_JOB."
    elif job.way is EntryMode.JOIN:
        cause = (
            f"no job {f'named {obstacle.name!r} ' * bool(obstacle.name)}is running at {where}, so there is none to join"
        )
        advice = "Start one with aiocoll.init(), or give aiocoll.elastic() ranks or start_size=." + others * bool(shown)
    elif obstacle.missing:
        cause = f"{name_ranks(obstacle.missing)} of {job.size} never came to the store at {where}"
        named = f" and the name {obstacle.name!r}" * bool(obstacle.name)
        advice = f"Check that every rank has started, and uses this address{named}." + others * bool(shown)
    elif job.start_size and obstacle.waiting < job.start_size:
        cause = f"only {obstacle.waiting} of the {job.start_size} processes that start {the_job} came to {where}"
        advice = "Start more, or lower start_size." + others * bool(shown)
    else:
        cause = f"the store at {where} has not yet let {the_job} start"
        advice = "A new store first gives a running job up to 3 s to come back, so allow a longer timeout."
    return printable(cause), printable(advice)
