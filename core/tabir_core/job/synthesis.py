"""The keys of `[synthesis]`."""

from pydantic import Field, PositiveInt

from tabir_core.job.toml import Table


class SynthesisSettings(Table):
    # Each spends an equal share of the budget: the first on single columns, the others on pairs.
    rounds: int = Field(20, ge=2, le=200)
    # Of synthetic.csv. By default as many as the sites hold.
    rows: PositiveInt | None = None
