"""The tasks that a job can name. A new one needs a folder, a line here, and its tables in `job/settings.py`."""

from pkgutil import resolve_name
from typing import NamedTuple

from tabir_core.job.job import Job
from tabir_core.job.settings import OWN_TASK
from tabir_tasks.builder import TaskBuilder


class TaskEntry(NamedTuple):
    """A task's builder, the file with its main result, and the template of its part of the report.

    The builder is imported only for a job that needs it, since some load pandas or SciPy.
    """

    builder: str
    result_file: str
    report: str


TASKS = {
    "train": TaskEntry("tabir_tasks.training.builder:Training", "model.safetensors", "training.html"),
    "statistics": TaskEntry("tabir_tasks.statistics.task:Statistics", "statistics.json", "statistics.html"),
    "synthesize": TaskEntry("tabir_tasks.synthesis.marginals.task:Synthesis", "synthetic.csv", "synthesis.html"),
    OWN_TASK: TaskEntry("tabir_tasks.custom.task:CustomTask", "result.json", "custom.html"),
}


def task_of(job: Job) -> TaskEntry:
    return TASKS[job.settings.task_kind]


def builder_for(job: Job, device: str = "cpu") -> TaskBuilder:
    builder: TaskBuilder = resolve_name(task_of(job).builder)(job, device)
    return builder
