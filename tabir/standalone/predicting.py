"""`tabir predict`: a run's model on new records, answering in the labels' own names and units."""

import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tabir.standalone.runs import open_run
from tabir_core.data import tables
from tabir_core.data.arrays import from_arrays
from tabir_core.data.facts import Facts
from tabir_core.data.images import image_paths, read_images
from tabir_core.data.loading import check_records, from_loader
from tabir_core.data.records import Records, TensorRecords, in_order
from tabir_core.data.schema import Column, Schema
from tabir_core.data.sheets import read_sheet
from tabir_core.errors import InputError
from tabir_core.job.code import blaming
from tabir_core.job.job import Job
from tabir_core.job.keys import DataSettings
from tabir_core.summary import MEANINGS
from tabir_server.run_folder import RunFolder

log = logging.getLogger(__name__)

MOST_PROBABILITIES = 1000
# A row of nothing but gaps is no record, so a table's rows are numbered as in its file.
ROW = "row_in_file"
# By heading, with one cell for each record.
Columns = dict[str, list[str]]


@torch.no_grad()
def predict(run: Path, job_file: Path | None, path: Path, device: str) -> Iterator[tuple[str, ...]]:
    """A header, and a row for each record in the file's order. Any labels in the file are ignored."""
    training, summary = open_run(run, job_file, device), RunFolder(run).summary()
    ends_in_ruin = summary.stop_reason == "diverged" and summary.model_round == summary.rounds_completed
    if ends_in_ruin or not summary.model_round:
        raise InputError(f"{run} holds no trained model. {MEANINGS[summary.stop_reason]}")
    if not summary.is_final:
        log.info("This is the model of round %d. %s", summary.model_round, MEANINGS[summary.stop_reason])
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    learner, (records, columns) = training.learner, _unlabelled(training.job, path)
    classifies = bool(Facts.of(training.job).classes)
    learner.module.eval()
    with blaming(f"Running the model on {path}"):
        each = (learner.outputs_and_logits(learner.prepare(batch).inputs) for batch in in_order(records))
        outputs = torch.cat([(logits if classifies else own).double().cpu() for own, logits in each])
    columns |= _answers(training.job, outputs)
    if ROW in columns:
        columns[ROW] = columns.pop(ROW)  # last
    return iter([tuple(columns), *zip(*columns.values(), strict=True)])


def _unlabelled(job: Job, path: Path) -> tuple[Records, Columns]:
    """The records, and the columns by which a reader can tell them apart."""
    data = job.settings.data
    if job.schema:
        return _rows(job.schema, data.labels, path)
    if path.is_dir() and not data.loader:
        files = [str(file.relative_to(path)) for file in image_paths(path)]
        return read_images(path, data, labelled=False), {"file": files}
    records = from_loader(job, data.loader, path) if data.loader else from_arrays(path, labelled=False)
    if not data.loader:
        check_records(records, DataSettings(shape=data.shape), path)
    return records, {}


def _rows(schema: Schema, labels: list[str], path: Path) -> tuple[Records, Columns]:
    """The file may lack its labels and its ids. With no header, the fullest layout that fits it is used."""
    inputs = schema.inputs(labels)
    ids = {name: column for name, column in schema.columns.items() if column.type == "id"}
    unread = {name: inputs.get(name) or Column(type="id") for name in schema.columns}
    layouts = [unread, {name: unread[name] for name in unread if name not in labels}, inputs]
    for layout in layouts:
        narrowed = schema.model_copy(update={"columns": layout})
        try:
            sheet = read_sheet(path, narrowed, optional=layout.keys() - inputs.keys())
            break
        except InputError:
            if layout is layouts[-1]:
                raise
    rows = tables.rows_of(sheet, narrowed)
    encoded = tables.encode(inputs, rows.values)
    names = {name: rows.cells[name].tolist() for name in ids if name in rows.cells}
    return TensorRecords(encoded, torch.zeros(len(encoded))), names | {ROW: [str(line) for line in rows.cells.index]}


def _answers(job: Job, outputs: Tensor) -> Columns:
    facts, labels = Facts.of(job), job.settings.data.labels
    heading, flat = labels[0] if job.schema else "prediction", outputs.reshape(len(outputs), -1)
    if facts.multilabel and facts.classes:
        columns = Columns()
        for name, chances in zip(facts.classes, flat.sigmoid().T, strict=True):
            words = job.schema.columns[name].categories if job.schema else ["0", "1"]
            columns |= {name: [words[int(p > 0.5)] for p in chances], f"probability_{name}": _numbers(chances)}
        return columns
    if facts.classes and outputs.dim() > 2:  # a class for each position, as in a segmentation
        guessed = outputs.argmax(1) if outputs.shape[1] > 1 else (outputs > 0).long()
        return {heading: [" ".join(map(str, row)) for row in guessed.flatten(1).tolist()]}
    if facts.classes and (flat.shape[1] in (1, len(facts.classes)) or not job.settings.model.loss):
        scores = flat[:, : len(facts.classes)] if flat.shape[1] > 1 else torch.nn.functional.pad(flat, (1, 0))
        each = zip(facts.classes, scores.softmax(1).T, strict=False) if len(facts.classes) <= MOST_PROBABILITIES else ()
        likeliest = {heading: [facts.classes[at] for at in scores.argmax(1).tolist()]}
        return likeliest | {f"probability_{name}": _numbers(own) for name, own in each}
    if job.schema and not facts.classes and flat.shape[1] == 1:
        low, high = job.schema.columns[heading].bounds
        return {heading: _numbers((low + (flat[:, 0] + 1) * facts.target_unit).clamp(low, high))}
    return {heading + f"_{at}" * (flat.shape[1] > 1): _numbers(column) for at, column in enumerate(flat.T)}


def _numbers(values: Tensor) -> list[str]:
    return [f"{value:.8g}" for value in values.tolist()]
