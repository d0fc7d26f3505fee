"""`tabir init`: a job to start from and, for a table, a draft of its schema."""

import json
import math
from pathlib import Path
from typing import Any

from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.keys import MOST_SITES
from tabir_core.job.planning import SUGGESTED_FOR_TEXT
from tabir_core.job.settings import MIN_MASKED_QUORUM
from tabir_core.job.toml import toml_text
from tabir_core.storage import write_file
from tabir_ingest.drafted_facts import as_draft
from tabir_ingest.drafting import Draft, draft_schema
from tabir_ingest.ids import people_first
from tabir_ingest.images import described
from tabir_ingest.loading import load_records
from tabir_simulation.scenario import Sources

HEADING = """\
# The agreement among the parties: each runs from its own copy.
# `tabir check job.toml --data FILE` tries it on a site's records, and prints the privacy plan.

"""
CHOOSE_A_UNIT = """\
# An id repeats. The job is refused until one of these lines says whom the guarantee is for:
# all rows with the same id in that column, or each row by itself.
"""
PLANNED = """\
# It names no model and no training, so Tabir plans both from the budget. To train your own, set model.factory.
"""


def start(folder: Path, data: Path | None, label: str | None, sites: int, unit: str | None = None) -> list[str]:
    """Writes the job, and a table's schema. Returns what to tell the user."""
    job_file, schema_file = folder / "job.toml", folder / "schema.toml"
    if taken := next((path for path in (job_file, schema_file) if path.exists()), None):
        raise InputError(f"{taken} exists, and is left as it is. Choose another folder, or remove it.")
    if sites > MOST_SITES:
        raise InputError(f"--sites may be {MOST_SITES:,} at most.")
    if data and not data.exists():
        raise InputError(f"{data} does not exist.")
    is_table = data is not None and not data.is_dir() and data.suffix.lower() != ".npz"
    if is_table != bool(label):
        raise InputError(
            "--label names the column to predict: a table given with --data needs it, and nothing else has one."
        )
    facts, privacy, said, rows = dict[str, Any](), dict[str, Any](epsilon=3.0), list[str](), 1
    model, undecided = dict[str, str](), list[str]()
    if data and is_table:
        draft = draft_schema(data, label)
        facts, rows = {"schema": schema_file.name, "label": draft.label}, draft.rows
        model = {"features": SUGGESTED_FOR_TEXT} if draft.schema.texts else {}
        if unit:
            privacy["unit"] = _unit_column(draft, unit)
        elif draft.repeating:
            undecided = people_first(name for name, column in draft.schema.columns.items() if column.type == "id")
        said = [
            f"  {name}: {'left out. ' * (name not in draft.schema.columns)}{note}" for name, note in draft.notes.items()
        ]
        said.append(
            f"Review {schema_file}, which was drafted from the records, and remove its line `reviewed = false`."
        )
        write_file(schema_file, draft.text())
    elif data:
        facts, rows = _facts_of_arrays(job_file, data)
        privacy |= {"unit": unit} if unit else {}
        said = [
            "Its [data] was drafted from the records. Before a deployment, check that those facts are public "
            "knowledge, and remove the line `reviewed = false`."
        ]
    content = {
        "model": model,
        "data": facts,
        "federation": {"sites": sites},
        "privacy": privacy | {"delta": min(1e-6, 10.0 ** -math.ceil(math.log10(10 * rows)))},
        "aggregation": {"method": "masked" if sites >= MIN_MASKED_QUORUM else "plain"},
    }
    text = HEADING + PLANNED + toml_text({name: table for name, table in content.items() if table})
    if undecided:
        choices = "".join(f"# unit = {json.dumps(name)}\n" for name in [*undecided, "row"])
        text = text.replace("\n[privacy]\n", f"\n[privacy]\n{CHOOSE_A_UNIT}{choices}")
        said.append(f"An id repeats, so choose whom to protect: remove the # from one `unit` line of {job_file}.")
    write_file(job_file, text)
    return [f"Wrote {job_file}.", *said]


def _unit_column(draft: Draft, unit: str) -> str:
    if unit.lower() == "row":
        return "row"
    ids = [name for name, column in draft.schema.columns.items() if column.type == "id"]
    if (name := draft.schema.name_of(unit)) not in ids:
        raise InputError(
            f"--unit is row, or one of the id columns ({', '.join(ids) or 'none'}); not {unit!r}. For another column, "
            "leave it out, give the column type id in the schema, and set privacy.unit in the job."
        )
    return str(name)


def _facts_of_arrays(job_file: Path, data: Path) -> tuple[dict[str, Any], int]:
    job = Job.of({"model": {"factory": "linear"}, "training": {"rounds": 1}, "federation": {"sites": 3}}, job_file)
    if data.is_dir():
        job = job.with_data(described([data], job.settings.data))
    records = load_records(job, data)
    facts = Sources([records], [data]).complete(job).settings.data
    return as_draft(facts).model_dump(exclude_none=True), len(records)
