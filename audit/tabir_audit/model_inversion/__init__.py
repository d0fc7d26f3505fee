"""Model inversion (Fredrikson et al., 2015): what the final model says about the inputs that it was trained on."""

from tabir_audit.findings import Audit
from tabir_audit.model_inversion.classes import audit_classes
from tabir_audit.model_inversion.columns import audit_columns
from tabir_audit.spaces import space_of
from tabir_audit.spaces.arrays import Arrays
from tabir_audit.spaces.table import Table
from tabir_core.data.records import Records
from tabir_core.errors import InputError
from tabir_simulation.subject import Subject


def audit_model_inversion(subject: Subject, truth: Records, non_members: Records | None, columns: list[str]) -> Audit:
    """Infers hidden columns if the job's records are a table, and rebuilds the classes if they are images or arrays."""
    space = space_of(subject.job, subject.learner, truth)
    if isinstance(space, Table):
        return audit_columns(subject, space, truth, non_members, columns)
    if not isinstance(space, Arrays):
        raise InputError("Model inversion is for images and tables. For text, use `tabir audit extraction`.")
    if subject.job.settings.plans_model:
        raise InputError("This audit follows a network's gradient, and the run has a planned model. Try membership.")
    if columns or non_members:
        raise InputError("--column and --non-members are for a table, and this job has no schema. Leave them out.")
    return audit_classes(subject, space, truth)
