"""Opens a saved generator, of whichever method."""

import json
from pathlib import Path

from tabir_core.data.schema import Schema
from tabir_core.errors import InputError
from tabir_core.job.toml import parse_toml, validate
from tabir_core.tensor_files import DamagedFileError, load_tensors
from tabir_tasks.synthesis.ctgan.generator import Ctgan
from tabir_tasks.synthesis.gan.generator import About, Gan
from tabir_tasks.synthesis.generator import Generator
from tabir_tasks.synthesis.marginals.generator import Marginals
from tabir_tasks.synthesis.saving import FILE, FORMAT

METHODS: dict[str, type[Generator]] = {Marginals.method: Marginals, Ctgan.method: Ctgan}


def load_generator(run: Path) -> Generator | Gan:
    """Loads the generator in a run's folder. `run` may also be the generator's file itself."""
    path = run if run.is_file() else run / FILE
    if not path.is_file():
        raise InputError(
            f'{run} holds no generator. `tabir synthesize --save RUN` makes one, as does task = "synthesize".'
        )
    try:
        tensors, note = load_tensors(path)
        about = json.loads(note)
        if about["format"] != FORMAT or about["method"] not in (*METHODS, Gan.method):
            raise InputError(f"{path} was written by a newer Tabir. Upgrade to open it.")
        if about["method"] == Gan.method:
            return Gan(About.model_validate(about["images"]), tensors)
        return METHODS[about["method"]](validate(Schema, parse_toml(about["schema"], path), path), tensors)
    except (DamagedFileError, RuntimeError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a generator. Copy it again from its run folder.") from error
