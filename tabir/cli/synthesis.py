"""`tabir synthesize` and `tabir sample`: a synthetic copy of some records, and more from its generator."""

import re
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tabir.cli.logs import out as console
from tabir.cli.options import Device, DeviceChoice, MaxEpsilon, Overwrite, OwnState, PublicRows, StartAfresh, check_out
from tabir.cli.progress import showing_progress
from tabir.cli.terminal import stoppable
from tabir_core.errors import InputError

EPSILON, DELTA = 1.0, 1e-6

Out = Annotated[
    Path, Option(metavar="FILE", help="Rows go to .csv, .tsv, .parquet or .xlsx; images to .npz or a new folder.")
]


class Method(StrEnum):
    marginals = "marginals"
    ctgan = "ctgan"
    gan = "gan"


OPTIONS = {
    Method.marginals: {"--schema", "--label"},
    Method.ctgan: {"--schema", "--steps"},
    Method.gan: {"--steps", "--shape", "--seed"},
}


@stoppable
def synthesize(
    file: Annotated[Path, Argument(metavar="FILE", help="A table, an .npz file of images, or a folder of them.")],
    out: Out,
    schema: Annotated[Path | None, Option("--schema", metavar="SCHEMA", help="A table's schema.")] = None,
    method: Annotated[
        Method | None,
        Option(case_sensitive=False, help="By default marginals for a table, gan for images. ctgan has no DP."),
    ] = None,
    epsilon: Annotated[float | None, Option(metavar="E", help="By default 1.")] = None,
    delta: Annotated[float | None, Option(metavar="D", help="By default 1e-6.")] = None,
    no_privacy: Annotated[bool, Option("--no-privacy", help="Add no noise, and give no guarantee.")] = False,
    rows: Annotated[int | None, Option(metavar="N", min=1, help="By default, about as many as FILE has.")] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="Spend more on this column's relations.")] = None,
    unit: Annotated[str | None, Option(metavar="COLUMN", help="Protect each person, whom this column names.")] = None,
    state: OwnState = None,
    max_epsilon: MaxEpsilon = None,
    public_rows: PublicRows = None,
    start_afresh: StartAfresh = False,
    save: Annotated[Path | None, Option(metavar="RUN", help="Keep the generator there, for `tabir sample`.")] = None,
    steps: Annotated[int | None, Option(metavar="N", min=1, help="How long ctgan or gan trains.")] = None,
    shape: Annotated[str | None, Option(metavar="CxHxW", help="Scale a folder's images, as in 3x32x32.")] = None,
    seed: Annotated[int | None, Option(metavar="N", min=0, max=2**63 - 1, help="Of gan's first weights.")] = None,
    device: DeviceChoice = Device.auto,
    overwrite: Overwrite = False,
) -> None:
    """Make a synthetic copy of one table, or of one set of images."""
    from tabir.commands.one_table import LedgerOptions
    from tabir.commands.synthesize import Fitting, job_for
    from tabir_tasks.synthesis import writing
    from tabir_tasks.synthesis.gan import writing as image_writing

    are_images = file.is_dir() or file.suffix.lower() == ".npz"
    method = method or (Method.gan if are_images else Method.marginals)
    if are_images and method is not Method.gan:
        raise InputError(f"{method} is for tables. For the images in {file}, use --method gan.")
    if no_privacy and (epsilon is not None or delta is not None):
        raise InputError("--no-privacy adds no noise, so give either it or --epsilon and --delta.")
    if method is Method.ctgan and not no_privacy:
        raise InputError("ctgan gives no privacy guarantee. Accept that with --no-privacy, or use --method marginals.")
    given = {"--schema": schema, "--label": label, "--steps": steps, "--shape": shape, "--seed": seed}
    if stray := [option for option, value in given.items() if value is not None and option not in OPTIONS[method]]:
        others = " or ".join(other for other in Method if stray[0] in OPTIONS[other])
        raise InputError(f"{stray[0]} is for --method {others}, not {method}. Leave it out.")
    if method is not Method.gan and schema is None:
        raise InputError("A table needs --schema. `tabir init` drafts one.")
    check_out(out, overwrite, file, schema)
    if file.is_dir() and file.resolve() in out.resolve().parents:
        raise InputError(f"--out {out} would put synthetic images among the real ones. Choose another place.")
    for option, folder in (("--state", state), ("--save", save)):
        if folder and folder.resolve().is_relative_to(out.resolve()):
            raise InputError(f"{option} {folder} would be in the way of --out {out}. Choose separate places.")
    epsilon, delta = EPSILON if epsilon is None else epsilon, DELTA if delta is None else delta
    privacy = ({"mode": "off"} if no_privacy else {"epsilon": epsilon, "delta": delta}) | {"unit": unit}
    job = job_for(schema, privacy, label) if schema else None
    if job:
        writing.check_destination(out, rows, job.schema)
    else:
        image_writing.check_destination(out, rows)
        check_out(image_writing.sheet_beside(out), overwrite)
    with showing_progress(each_round=False) as show:
        fitting = Fitting(file, privacy, LedgerOptions(state, max_epsilon, public_rows, start_afresh), save, show)
        if job is None:
            fitted = fitting.gan(_shape(shape) if shape else None, steps, seed or 0, device.value)
        elif method is Method.ctgan:
            fitted = fitting.ctgan(job, steps, device.value)
        else:
            fitted = fitting.marginals(job)
    console.print(fitted.total)
    written = fitted.generator.write(out, rows := rows or fitted.generator.rows, seed=seed or 0)
    promise = "no privacy guarantee" if no_privacy else f"epsilon {epsilon:g}, delta {delta:g}"
    console.print(f"{rows:,} {'rows' if schema else 'images'}, {promise}. See {' and '.join(map(str, written))}")


@stoppable
def sample(
    run: Annotated[Path, Argument(metavar="RUN", help="A folder that holds a generator.")],
    rows: Annotated[int, Option(metavar="N", min=1, help="How many to draw.")],
    out: Out,
    where: Annotated[
        list[str] | None, Option(metavar="CONDITION", help="Such as `age>=65`, or `class=7` for images. All must hold.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, max=2**63 - 1, help="The same seed draws the same rows.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw more rows or images from a saved generator. That spends no privacy."""
    from tabir_tasks.synthesis.gan.generator import Gan
    from tabir_tasks.synthesis.gan.writing import sheet_beside
    from tabir_tasks.synthesis.loading import load_generator

    generator = load_generator(run)
    check_out(out, overwrite)
    if isinstance(generator, Gan) and out.name:
        check_out(sheet_beside(out), overwrite)
    written = generator.write(out, rows, where or (), seed)
    console.print(f"See {' and '.join(map(str, written))}")


def _shape(text: str) -> tuple[int, int, int]:
    if not (found := re.fullmatch(r"\D*(\d{1,9})\D+(\d{1,9})\D+(\d{1,9})\D*", text)):
        raise InputError(f"--shape is channels, height and width, such as 3x32x32; not {text!r}.")
    return int(found[1]), int(found[2]), int(found[3])
