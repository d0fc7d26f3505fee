"""Opens a saved generator, of whichever method."""

import json
import tomllib
from pathlib import Path

from tabir_core.data.schema import Schema
from tabir_core.errors import InputError
from tabir_core.job.toml import validate
from tabir_core.tensor_files import DamagedFileError, load_tensors
from tabir_synth.ctgan.generator import Ctgan
from tabir_synth.generator import FILE, FORMAT, Generator
from tabir_synth.marginals.generator import Marginals

METHODS: dict[str, type[Generator]] = {Marginals.method: Marginals, Ctgan.method: Ctgan}


def load_generator(run: Path) -> Generator:
    """`run` is a folder, or the generator's file itself."""
    path = run if run.is_file() else run / FILE
    if not path.is_file():
        raise InputError(
            f'{run} holds no generator. `tabir synthesize --save RUN` makes one, as does task = "synthesize".'
        )
    try:
        tensors, note = load_tensors(path)
        about = json.loads(note)
        if about["format"] != FORMAT or about["method"] not in METHODS:
            raise InputError(f"{path} was written by a newer Tabir. Upgrade to open it.")
        return METHODS[about["method"]](validate(Schema, tomllib.loads(about["schema"]), path), tensors)
    except (DamagedFileError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a generator. Copy it again from its run folder.") from error
