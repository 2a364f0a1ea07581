"""Who this process is to Ray."""

import sys
from typing import NamedTuple


class RayCaller(NamedTuple):
    """An actor, a task or a driver, by Ray's ids."""

    job: str
    id: str  # the actor's, or else the task's, or else one of the driver's connection. A restart keeps it
    task: str | None  # None in the driver. A retry keeps it
    actor: str | None
    scope: str  # the cluster and the namespace, which have one store

    @property
    def job_name(self) -> str:
        return f"ray-{self.job}"


def find_ray_caller() -> RayCaller | None:
    """Describe the code that calls this, or return None if this process is not connected to Ray."""
    ray = sys.modules.get("ray")
    if ray is None or not hasattr(ray, "is_initialized") or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    job, scope = context.get_job_id(), f"{context.get_session_name()}/{context.namespace}"
    if context.worker.mode != ray.WORKER_MODE:
        return RayCaller(job, f"{context.get_session_name()}/{job}", None, None, scope)
    task, actor = context.get_task_id() or context.get_worker_id(), context.get_actor_id()
    return RayCaller(job, actor or task, task, actor, scope)
