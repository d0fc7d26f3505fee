"""The keys of `[synthesis]`."""

from typing import Annotated

from pydantic import Field

from tabir_core.job.toml import Table

# Every party writes them after the budget is spent. `tabir sample` draws more.
MOST_ROWS = 100_000_000


class SynthesisSettings(Table):
    # Each spends an equal share of the budget: the first on single columns, the others on pairs.
    rounds: int = Field(20, ge=2, le=200)
    # Of synthetic.csv. By default as many as the sites hold.
    rows: Annotated[int, Field(gt=0, le=MOST_ROWS)] | None = None
