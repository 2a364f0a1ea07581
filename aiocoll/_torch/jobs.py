"""Reads the `job` argument of the functions in `aiocoll.torch`."""

from .._elastic.attempts import Attempts
from .._elastic.blocking import BlockingJob
from .._elastic.job import Job


def inside_of(job: Job | BlockingJob) -> Attempts:
    if not isinstance(job, Job | BlockingJob):
        raise TypeError(f"job must be what `with aiocoll.elastic(state) as job` gives, not {type(job).__name__}")
    return (job if isinstance(job, Job) else job._internal.inner)._internal
