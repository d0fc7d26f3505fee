"""Measures how often the detector is right, always on images that it has not seen."""

from collections.abc import Mapping, Sequence

import numpy as np

from tabir_audit.findings import Control, Figures
from tabir_audit.fingerprint.alterations import ALTERATIONS, altered
from tabir_audit.fingerprint.detector import Answers, Detector, split_slices
from tabir_audit.fingerprint.traces import Traces, traces
from tabir_audit.images import Pixels, as_pixels
from tabir_audit.rates import Separation, share

# The grey levels that the control's fingerprint adds to each pixel, or takes from it.
PLANTED = 3


def separation(real: Answers, *generated: Answers) -> Separation:
    """Pairs the log odds of the generated images, as positives, with those of the real ones."""
    return Separation(np.concatenate([each.odds for each in generated]), real.odds)


def detection(real: Answers, *generated: Answers) -> Figures:
    """Measures how well generated images are told from real ones: the AUC, and the true and false positive rates."""
    figures = separation(real, *generated).figures()
    del figures["epsilon_lower_bound"]
    called = np.concatenate([each.is_generated for each in generated])
    return figures | {"generated_caught": share(called), "real_accused": share(real.is_generated)}


def attribution(generated: Sequence[Answers]) -> Figures | None:
    """Returns the share of images given to the right one of the known generators, or None if there is only one."""
    return share([each.generator == at for at, each in enumerate(generated)]) if len(generated) > 1 else None


def open_set(real: Traces, generators: Mapping[str, Traces]) -> dict[str, Figures]:
    """Leaves each generator in turn out of the training, and measures how the detector then treats its images."""
    found = {}
    for name, left_out in generators.items() if len(generators) > 1 else ():
        detector = Detector([real, *(each for other, each in generators.items() if other != name)])
        answers = detector(left_out[split_slices(len(left_out))[2]])
        unknown = share(answers.is_generated & ~answers.is_familiar) if detector.knows_strangers else None
        found[name] = detection(detector.tested()[0], answers) | {"called_unknown": unknown}
    return found


def robustness(detector: Detector, sources: Sequence[Pixels]) -> dict[str, Figures]:
    """Measures the detector on real and generated images that are altered alike.

    `as_learnt` is the detector as it is, and `relearnt` one trained on samples that were altered in the same way.
    """
    found = {}
    for name, alteration in ALTERATIONS.items():
        changed = [traces(altered(pixels, alteration)) for pixels in sources]
        found[name] = {
            "as_learnt": summary([detector(each[split_slices(len(each))[2]]) for each in changed]),
            "relearnt": summary(Detector(changed).tested()),
        }
    return found


def summary(tested: Sequence[Answers]) -> Figures:
    """Returns the detection and attribution figures. The real images' answers come first in `tested`."""
    return detection(*tested) | {"attribution": attribution(tested[1:])}


def controls(real: Pixels) -> tuple[Control, Control]:
    """Runs the control that must succeed, and the one that must not."""
    one, other = np.split(real[: len(real) // 2 * 2], 2)
    marked = as_pixels(other + np.random.default_rng(0).choice([-PLANTED, PLANTED], real.shape[1:]).astype(np.int16))

    def control(case: str, suspect: Pixels) -> Control:
        found = separation(*Detector([traces(one), traces(suspect)]).tested())
        auc, *interval = found.auc()
        return Control(case=case, leaked=found.leaks(1), figures={"auc": auc, "auc_interval": interval})

    return (
        control("real images, of which half were given a faint pattern", marked),
        control("two random halves of the real images", other),
    )
