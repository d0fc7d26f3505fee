"""The coordinator's side of the marginals method: it chooses each round's queries, and fits a model to the answers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tabir_core.tensors import Tensors, pack, unpack
from tabir_ingest.parse_values import Floats
from tabir_tasks.synthesis.lattice import Lattice
from tabir_tasks.synthesis.marginals.chain import Bins, Chain
from tabir_tasks.synthesis.marginals.histograms import CERTAIN, Histogram, totals
from tabir_tasks.synthesis.marginals.queries import LEVELS, PRECISION, Answer, Ints, Plan, Query, Room
from tabir_tasks.synthesis.marginals.selection import choose, misfit

Answers = dict[Query, Answer]

# The share of the rounds that go to single columns, and how often the pairs are chosen anew in the others.
ZOOMING, PASSES = 0.3, 4
# The share of a column that has no cell left to split, beside one that has.
SETTLED = 0.25
# How many rows the model draws for a fit that only guides the next pass, and for the last.
ROUGH_ROWS, FINAL_ROWS = 3000, 30000
# How much of a pair's earlier misfit still counts after a pass, and how much more a pair with the label needs.
MEMORY, LABEL = 0.5, 4.0


@dataclass(frozen=True)
class Schedule:
    """Divides the rounds between one-way histograms, which come first, and several passes over pairs of columns.

    Rounds spend equal shares of the budget, so a pass asks the same queries for several rounds.

    Attributes:
        zooms: The number of rounds that refine the histograms.
        ends: The last round of each pass.
        labels: The indices of the label columns, whose pairs get more of the budget.
    """

    zooms: int
    ends: list[int]
    labels: Sequence[int]

    @classmethod
    def of(cls, rounds: int, columns: int, labels: Sequence[int]) -> Self:
        zooms = math.ceil(ZOOMING * rounds) if columns > 1 else rounds
        return cls(zooms, np.unique(np.ceil(np.linspace(zooms, rounds, PASSES + 1)[1:])).astype(int).tolist(), labels)

    def length(self, number: int) -> int:
        """Returns the number of rounds in the pass that contains this round."""
        end = min(end for end in self.ends if end >= number)
        return end - max(start for start in (self.zooms, *self.ends) if start < number)


@dataclass(frozen=True)
class Estimation:
    """The coordinator's state between rounds.

    Attributes:
        histograms: Each column's estimated distribution.
        needs: For each pair of columns, how much it needs to be measured.
        rounds: The number of rounds completed.
        rows: The number of rows at all sites together.
        deviation: The noise that a whole round leaves on a single table, as a share of the rows.
        answers: The answers that the chain was fitted to.
        fresh: The answers of the pass under way.
        weights: The chain's weights, once it has been fitted.
    """

    histograms: list[Histogram]
    needs: Floats
    rounds: int = 0
    rows: int = 0
    deviation: float = 1.0
    answers: Answers = field(default_factory=dict)
    fresh: Answers = field(default_factory=dict)
    weights: Tensor = field(default_factory=lambda: torch.zeros(0, 0))

    @classmethod
    def start(cls, lattices: Sequence[Lattice]) -> Self:
        return cls([Histogram.unseen(each) for each in lattices], np.ones((len(lattices), len(lattices))))

    def plan(self, schedule: Schedule, room: Room) -> Plan:
        """Chooses the next round's queries, and each one's share of the round's budget."""
        if self.rounds >= schedule.zooms:
            needs = self.needs.copy()
            needs[schedule.labels, :] *= LABEL
            needs[:, schedule.labels] *= LABEL
            levels, deviation = self._levels(room), self.deviation / math.sqrt(schedule.length(self.rounds + 1))
            shares = choose(needs, self._bins(levels), deviation)
            return Plan([each.cuts(each.starts) for each in self.histograms], levels, shares)
        zoomed, queries = self._zoomed(), [Query(0, at, at) for at in range(len(self.histograms))]
        if not self.rounds:
            queries += [Query(PRECISION, at, at) for at, h in enumerate(self.histograms) if len(h.lattice.steps) > 1]
        is_new = [not np.isin(starts, each.starts).all() for each, starts in zip(self.histograms, zoomed, strict=True)]
        weights = np.array([1.0 if is_new[query.one] else SETTLED for query in queries])
        return Plan(
            [each.cuts(starts) for each, starts in zip(self.histograms, zoomed, strict=True)],
            [np.tile(np.arange(len(starts)), (LEVELS, 1)) for starts in zoomed],
            dict(zip(queries, weights / weights.sum(), strict=True)),
        )

    def after(self, answers: Answers, schedule: Schedule, room: Room) -> "Estimation":
        """Returns the state after one more round, given the answers to `plan`."""
        done = replace(self, rounds=self.rounds + 1)
        if self.rounds < schedule.zooms:
            seen = [self._seen(at, starts, answers) for at, starts in enumerate(self._zoomed())]
            return replace(done, histograms=seen)
        done = replace(done, fresh=_merged(self.fresh, answers))
        return done._refitted(room, done.rounds == schedule.ends[-1]) if done.rounds in schedule.ends else done

    def _zoomed(self) -> list[Floats]:
        shares = sum(1 if each.lattice.is_ordered else SETTLED for each in self.histograms)
        deviation = self.deviation * math.sqrt(shares)
        return [each.zoom(deviation, self.rows) if self.rounds else each.starts for each in self.histograms]

    def _seen(self, column: int, starts: Floats, answers: Answers) -> Histogram:
        histogram, answer = self.histograms[column], answers[Query(0, column, column)]
        if self.rounds:
            return histogram.seen(starts, answer)
        lattice = histogram.lattice
        if digits := answers.get(Query(PRECISION, column, column)):
            lattice = lattice.at_precision(digits.table, CERTAIN * math.sqrt(digits.variance))
        return histogram.first_seen(answer, lattice)

    def _refitted(self, room: Room, is_last: bool) -> "Estimation":
        columns, rng = self._bins(self._levels(room)), np.random.default_rng(self.rounds)
        needs, answers = self.needs * bool(self.answers), _merged(self.answers, self.fresh)
        if not is_last:
            drawn = self._chain(columns).draw(FINAL_ROWS, rng).T.contiguous().numpy()
            for query, answer in self.fresh.items():
                needs[query[1:]] = MEMORY * needs[query[1:]] + misfit(query, answer, columns, drawn)
        chain = Chain.fitted(columns, answers, FINAL_ROWS if is_last else ROUGH_ROWS, rng)
        return replace(self, needs=needs, answers=answers, fresh={}, weights=chain.weights)

    def _levels(self, room: Room) -> list[Ints]:
        return [each.levels(most) for each, most in zip(self.histograms, room.bins, strict=True)]

    def _bins(self, levels: Sequence[Ints]) -> list[Bins]:
        return [
            Bins(
                totals(groups[-1], each.distribution()),
                totals(groups[-1], each.variance),
                groups[:, np.unique(groups[-1], return_index=True)[1]],
                each.lattice.is_ordered,
                each.has_gaps,
            )
            for each, groups in zip(self.histograms, levels, strict=True)
        ]

    def _chain(self, columns: Sequence[Bins]) -> Chain:
        return Chain(list(map(len, columns)), self.weights) if len(self.weights) else Chain.independent(columns)

    def generator(self, room: Room) -> Tensors:
        """Returns the tensors from which a `Marginals` generator is built. It works after any round."""
        levels = self._levels(room)
        made = Tensors({name: torch.zeros(spec.shape, dtype=spec.dtype) for name, spec in room.generator.items()})
        for at, (each, groups) in enumerate(zip(self.histograms, levels, strict=True)):
            for name, values in ("starts", each.starts), ("mass", each.distribution()), ("bins", groups[-1]):
                made[name].numpy()[at, : len(values)] = values
            made["steps"][at] = each.lattice.step
        weights = self._chain(self._bins(levels)).weights
        made["weights"][: len(weights), : len(weights)] = weights
        made["rows"].fill_(self.rows)
        return made

    def tensors(self) -> Tensors:
        """Returns the state as named tensors, for a checkpoint."""
        own = {"needs": self.needs, "rounds": self.rounds, "rows": self.rows, "deviation": self.deviation}
        groups: dict[str, Mapping[str, object]] = {"study": own | {"weights": self.weights.numpy()}}
        groups |= {"answers": _flattened(self.answers), "fresh": _flattened(self.fresh)}
        for at, each in enumerate(self.histograms):
            cells = {"starts": each.starts, "mass": each.mass, "variance": each.variance}
            groups[f"column {at}"] = cells | {"step": each.lattice.step}
        return pack({group: _as_tensors(part) for group, part in groups.items()})

    @classmethod
    def of(cls, state: Mapping[str, Tensor], lattices: Sequence[Lattice]) -> Self:
        """Restores the state from what `tensors` returned."""
        groups = {
            group: {name: tensor.numpy() for name, tensor in part.items()} for group, part in unpack(state).items()
        }
        own, columns = groups["study"], [groups[f"column {at}"] for at in range(len(lattices))]
        histograms = [
            Histogram(replace(lattice, step=float(each["step"])), each["starts"], each["mass"], each["variance"])
            for lattice, each in zip(lattices, columns, strict=True)
        ]
        scalars = int(own["rounds"]), int(own["rows"]), float(own["deviation"])
        answers, fresh = _restored(groups["answers"]), _restored(groups["fresh"])
        return cls(histograms, own["needs"], *scalars, answers, fresh, state["study/weights"])


def _as_tensors(values: Mapping[str, object]) -> Tensors:
    return Tensors({name: torch.from_numpy(np.array(value)) for name, value in values.items()})


def _merged(old: Answers, new: Answers) -> Answers:
    return old | {query: old[query] | answer if query in old else answer for query, answer in new.items()}


def _flattened(answers: Answers) -> dict[str, Floats | Ints]:
    return {
        "queries": np.array(list(answers), np.int64).reshape(-1, 3),
        "ends": np.cumsum([len(answer.table) for answer in answers.values()], dtype=np.int64),
        "tables": np.concatenate([np.zeros(0), *(answer.table for answer in answers.values())]),
        "variances": np.array([answer.variance for answer in answers.values()], float),
    }


def _restored(flat: Mapping[str, Floats]) -> Answers:
    tables = np.split(flat["tables"], flat["ends"].tolist())[:-1]
    found = zip(flat["queries"].tolist(), tables, flat["variances"].tolist(), strict=True)
    return {Query(*query): Answer(table, variance) for query, table, variance in found}
