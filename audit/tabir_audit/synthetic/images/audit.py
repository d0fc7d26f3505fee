"""`tabir audit synthetic`, for images."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tabir_audit.findings import Audit, Figures, counted
from tabir_audit.images import Images, Pixels, read_alike
from tabir_audit.rates import Scores
from tabir_audit.side_by_side import MOST_SHOWN, Exhibit, gallery
from tabir_audit.spaces.arrays import Arrays
from tabir_audit.synthetic import closeness, pictures
from tabir_audit.synthetic.attacks import View
from tabir_audit.synthetic.files import Files, checked
from tabir_audit.synthetic.images import copies
from tabir_audit.synthetic.images.fidelity import fidelity
from tabir_audit.synthetic.images.likeness import Likeness
from tabir_audit.synthetic.images.utility import utility
from tabir_audit.synthetic.trial import Trial, sides

log = logging.getLogger(__name__)


def read_images(synthetic: Path, train: Path, holdout: Path, reference: Path | None) -> Files[Images]:
    notes: list[str] = []
    paths = [path for path in (synthetic, train, holdout, reference) if path]
    made, *real = checked(read_alike(paths, notes, scale_folders=True))
    if made.labels is not None and real[0].labels is not None and (strays := set(made.labels) - set(real[0].labels)):
        notes.append(f"{synthetic.name} has classes that {train.name} lacks: {', '.join(sorted(strays)):.300}.")
    for note in notes:
        log.warning("%s", note)
    return Files(made, real[0], real[1], real[2] if reference else None, notes)


@dataclass(frozen=True)
class ImageView(View):
    likeness: Likeness
    pixels: Sequence[Pixels]

    @classmethod
    def of(cls, likeness: Likeness, targets: Pixels, synthetic: Pixels, reference: Pixels) -> "ImageView":
        return cls(
            likeness(targets), likeness(synthetic), likeness(reference), likeness, (targets, synthetic, reference)
        )

    def rivals(self) -> dict[str, Scores]:
        """One more: how much closer the closest synthetic image is than the closest real one, once both are aligned."""
        made, real = (self.likeness.closest(self.pixels[0], among).distances[:, 0] + 1e-3 for among in self.pixels[1:])
        return super().rivals() | {"aligned": np.log(real / made)}


def audit_images(files: Files[Images], targets: int, delta: float) -> Audit:
    likeness = Likeness(sides(files)[0].values)
    trial = Trial(files, partial(ImageView.of, likeness), targets, delta, other_tests=2)
    log.info("Searching for copies.")
    exact, near = closeness.copies(files, trial.outcome.tests), copies.near_copies(files, likeness, trial.outcome.tests)
    distances = copies.distances(files, likeness)
    log.info("Measuring fidelity and utility.")

    (exposed, as_high), samples = trial.most_exposed(), files.synthetic.head(MOST_SHOWN)
    echoes = files.synthetic.take(likeness.closest(exposed.values, files.synthetic.values).positions[:, 0])
    neighbours = likeness.closest(samples.values, files.train.values).positions.T
    findings = trial.findings(
        exact["beyond_chance"] or near.figures["beyond_chance"],
        _in_words(exact, near.figures),
        {
            "most_exposed": [
                {"row": real, "closest_synthetic_row": made, "non_members_as_high": count}
                for real, made, count in zip(
                    exposed.names.tolist(), echoes.names.tolist(), as_high.tolist(), strict=True
                )
            ],
            "copies": exact,
            "near_copies": near.figures,
            "closest_record": closeness.summarise(distances),
            "fidelity": fidelity(files, likeness),
            "utility": utility(files),
        },
    )
    ranked = zip(("closest training image", "second closest", "third closest"), neighbours, strict=False)
    page = {
        "closeness": pictures.closeness(distances, "image"),
        "samples": _shown({"synthetic": samples} | {caption: files.train.take(row) for caption, row in ranked}),
        "exposed": _shown({"training image": exposed, "closest synthetic image": echoes}),
        "nearest": _shown({"training image": near.originals, "synthetic image": near.synthetic}),
    }
    return Audit(findings, trial.page() | page, template="synthetic-images")


def _in_words(exact: Figures, near: Figures) -> str:
    words = ""
    if closeness.worth_a_look(exact):
        words += f" There are exact copies of {counted(exact['train_rows'], 'training image')}."
    if near["beyond_chance"] and near["train_rows"] > exact["train_rows"]:
        words += f" There are exact or near copies of {counted(near['train_rows'], 'training image')}."
    return words


def _shown(rows: Mapping[str, Images]) -> Exhibit | None:
    """The first row's names head the columns."""
    if not (first := next(iter(rows.values()))):
        return None
    versions = {caption: torch.from_numpy(images.values[:MOST_SHOWN]).float() for caption, images in rows.items()}
    return gallery(Arrays(first.values.shape[1:], None), versions, [str(name)[-12:] for name in first.names], 0, 255)
