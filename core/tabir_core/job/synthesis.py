"""The keys of `[synthesis]`."""

from typing import Annotated

from pydantic import Field

from tabir_core.job.toml import Table

# Every party writes them after the budget is spent. `tabir sample` draws more.
MOST_ROWS = 100_000_000


class SynthesisSettings(Table):
    """How `task = "synthesize"` makes its table."""

    rounds: int = Field(20, ge=2, le=200)
    """Each round spends an equal share of the budget: the first ones on single columns, the others on pairs."""
    rows: Annotated[int, Field(gt=0, le=MOST_ROWS)] | None = None
    """The rows of `synthetic.csv`. By default the sites' public row counts together, up to a million."""
