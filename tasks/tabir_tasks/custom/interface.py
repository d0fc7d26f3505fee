"""The interface that a user's own task is written against."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from tabir_core.data.schema import Column
from tabir_core.privacy.plan import Stage
from tabir_core.tensors import Tensors


class Task(ABC):
    """A computation on a table that needs only sums over its rows.

    In each round the sites receive the state, and `contribute` maps each row to tensors. Tabir clips those, adds them
    up with noise, and gives the total to `update`. Keep everything in the state, and nothing on `self`: only the state
    is saved and resumed. Keys under `[options]` in the job file are passed to the constructor.

    Attributes:
        columns: The schema's columns other than ids, by name. Each has a `type`, and `bounds` or `categories`.
            Tabir sets this before it calls any method.
    """

    columns: Mapping[str, Column]

    @abstractmethod
    def stages(self) -> Sequence[Stage]:
        """Returns the stages, which divide the job's budget among them."""

    @abstractmethod
    def initial_state(self) -> Mapping[str, Tensor]:
        """Returns the state before the first round. Its names, shapes and types must stay the same throughout."""

    @abstractmethod
    def contribute(self, stage: Stage, state: Tensors, row: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns one row's part of the round's sums. Under DP, Tabir clips it to the stage's `sensitivity`.

        It runs at the sites under `torch.vmap`, so use `torch.where` in place of `if` on the row's values.

        Args:
            stage: The stage that the round belongs to.
            state: The coordinator's state.
            row: By column, one float64: a number within its bounds, a date in seconds since 1970, or a category's
                position. A gap is NaN. A row whose result holds NaN adds nothing.
        """

    @abstractmethod
    def update(self, stage: Stage, state: Tensors, sums: Tensors, noise: float) -> Mapping[str, Tensor]:
        """Returns the state after a round. It runs at the coordinator.

        Args:
            stage: The stage that the round belongs to.
            state: The state before the round.
            sums: The total of `contribute` over the rows of all sites in the round.
            noise: The standard deviation of the noise on each value of `sums`. It is 0 with DP off.
        """

    @abstractmethod
    def report(self, state: Tensors) -> Mapping[str, Any]:
        """Returns the content of `result.json`, from the last state. The report shows a list of dicts as a table."""
