"""The keys of `[synthesis]`."""

from pydantic import PositiveInt

from tabir_core.job.toml import Table


class SynthesisSettings(Table):
    rounds: PositiveInt = 1
