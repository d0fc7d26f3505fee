"""`tabir audit fingerprint`: tells generated images from real ones, and names their generator."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from tabir_audit.findings import Audit, Figures, Findings, counted
from tabir_audit.fingerprint import measures, pictures
from tabir_audit.fingerprint.detector import Answers, Detector, parts
from tabir_audit.fingerprint.sources import REAL, UNDECIDED, UNKNOWN, Sources
from tabir_audit.fingerprint.traces import middle, traces
from tabir_audit.rates import share
from tabir_ingest.write_table import csv_bytes

log = logging.getLogger(__name__)

ANSWERS, MOST_SHOWN = "answers.csv", 24


class Fingerprints(Findings):
    """What leaks here is where an image came from."""

    @property
    def title(self) -> str:
        return {"leaks": "Fingerprint found", "no leak found": "No fingerprint found"}.get(self.verdict, "Inconclusive")


@dataclass(frozen=True)
class Namer:
    """Puts answers into words, but only those that the test showed to be better than guesses."""

    generators: Sequence[str]
    detects: bool = True
    attributes: bool = True

    def __call__(self, answers: Answers) -> list[tuple[str, str]]:
        """For each image, whether it is real, and if it is not, its generator."""
        if not self.detects:
            return [(UNDECIDED, "")] * len(answers.odds)
        return [
            ("generated", UNKNOWN if not familiar else self.generators[at] if self.attributes else UNDECIDED)
            if generated
            else (REAL, "")
            for generated, at, familiar in zip(
                answers.is_generated, answers.generator, answers.is_familiar, strict=True
            )
        ]


def audit_fingerprint(sources: Sources) -> Audit:
    pixels = {name: middle(images.values) for name, images in sources.samples.items()}
    names, count = list(pixels)[1:], len(pixels[REAL])
    log.info("Learning from %d images of each source.", count)
    traced = {name: traces(each) for name, each in pixels.items()}
    detector = Detector(list(traced.values()))
    real, *generated = tested = detector.tested()
    summary = measures.summary(tested)
    open_set = measures.open_set(traced[REAL], {name: traced[name] for name in names})
    log.info("Trying altered images, and the two controls.")
    must_leak, must_not_leak = measures.controls(pixels[REAL])
    learnt, calibrating, kept = (len(range(count)[part]) for part in parts(count))

    generators = {
        name: measures.detection(real, each) | {"found": measures.separation(real, each).leaks(len(names))}
        for name, each in zip(names, generated, strict=True)
    }
    found = any(each["found"] for each in generators.values())
    attributes = not summary["attribution"] or summary["attribution"]["interval"][0] > 1 / len(names)
    questioned, answers = _answers(sources, detector, Namer(names, found and not must_not_leak.leaked, attributes))
    counts = Counter((row["answer"], row["generator"]) for row in questioned).most_common()
    findings = Fingerprints(
        audit="fingerprint",
        leak_found=found,
        headline=_headline(summary, len(names), [row for row in questioned if row["answer"] != UNDECIDED]),
        attacker_knows=[
            f"{learnt + calibrating:,} real images, and as many from each generator, with their sources",
            f"{kept:,} other images of each source, to be tested on",
            "nothing about how the generators work",
        ],
        attacks={"fingerprint": summary},
        baseline={"auc": 0.5, "attribution": 1 / len(names)},
        must_leak=must_leak,
        must_not_leak=must_not_leak,
        details={
            "images": {"learnt": learnt, "calibrating": calibrating, "tested": kept},
            "generators": generators,
            "confusion": {name: _confusion(each, names) for name, each in zip(pixels, tested, strict=True)},
            "knows_strangers": detector.knows_strangers,
            "open_set": open_set,
            "robustness": measures.robustness(detector, list(pixels.values())),
            "answers": [{"answer": answer, "generator": name, "images": n} for (answer, name), n in counts],
            "notes": sources.notes,
        },
    )
    thumbnails = [pictures.png(each) for images in sources.questioned for each in middle(images.values[:MOST_SHOWN])]
    page = {
        "fingerprints": pictures.fingerprints(pixels),
        "questioned": list(zip(questioned, thumbnails[:MOST_SHOWN], strict=False)),
    }
    return Audit(findings, page, answers)


def _answers(sources: Sources, detector: Detector, namer: Namer) -> tuple[list[dict[str, str]], dict[str, bytes]]:
    rows, samples = [], np.concatenate([images.keys for images in sources.samples.values()])
    for images in sources.questioned:
        for block in np.array_split(np.arange(len(images)), 1 + len(images) // 2_000):
            answers = detector(traces(middle((some := images.take(block)).values)))
            chances, seen = special.expit(answers.odds), np.isin(some.keys, samples)
            rows += [
                {
                    "file": images.path.name,
                    "image": str(name),
                    "answer": answer,
                    "generator": generator,
                    "chance_generated": f"{chance:.3f}" if namer.detects else "",
                    "among_samples": "yes" if is_sample else "no",
                }
                for name, (answer, generator), chance, is_sample in zip(
                    some.names, namer(answers), chances, seen, strict=True
                )
            ]
    return rows, {ANSWERS: csv_bytes([rows[0], *(row.values() for row in rows)])} if rows else {}


def _confusion(answers: Answers, names: Sequence[str]) -> Figures:
    said = np.array([generator or answer for answer, generator in Namer(names)(answers)])
    return {name: share(said == name) for name in (REAL, *names, UNKNOWN)}


def _headline(summary: Figures, generators: int, judged: list[dict[str, str]]) -> str:
    headline = (
        f"Given one real image and one generated, the detector picks the generated one {summary['auc']:.0%} of the "
        "time. Guessing gets 50%."
    )
    if right := summary["attribution"]:
        headline += (
            f" Among {generators} generators it names the right one {right['share']:.0%} of the time, where guessing "
            f"gets {1 / generators:.0%}."
        )
    if judged:
        generated = sum(row["answer"] != REAL for row in judged)
        headline += f" Of the {counted(len(judged), 'image')} in question, it calls {generated:,} generated."
    return headline
