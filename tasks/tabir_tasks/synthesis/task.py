"""The task as the engine finds it. Its code loads pandas and SciPy, which a job that trains should not wait for."""

from typing import TYPE_CHECKING

from tabir_core.job.job import Job

if TYPE_CHECKING:
    from tabir_tasks.synthesis.marginals.task import Synthesis


def synthesis(job: Job) -> "Synthesis":
    from tabir_tasks.synthesis.marginals.task import Synthesis

    return Synthesis(job)
