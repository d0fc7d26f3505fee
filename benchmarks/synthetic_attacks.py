"""Where Gen-LRA beats DCR and DOMIAS: against generators that memorise more or less, and against Tabir's own.

usage: python -m benchmarks.synthetic_attacks TABLE [GENERATOR ...]

TABLE has a header. A generator is noise:SCALE, marginals:EPSILON, marginals:off or ctgan:off.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import tabir, workspace
from tabir_audit.rates import Separation
from tabir_audit.synthetic.attacks import View, dcr, dcr_difference, domias, gen_lra_by_k
from tabir_audit.synthetic.encoding import Encoding
from tabir_audit.synthetic.reading import read_tables
from tabir_ingest.drafting import draft_schema

ROWS, TRIALS, KS, BANDWIDTHS = 1000, 5, (1, 5, 20, 200), (0.25, 0.5, 1, 2)
GENERATORS = ["noise:0.01", "noise:0.1", "noise:0.3", "noise:1", "marginals:1", "marginals:off", "ctgan:off"]


def memorised(train: pd.DataFrame, fresh: pd.DataFrame, scale: float, rng: np.random.Generator) -> pd.DataFrame:
    """Half fresh rows, and half training rows with noise, so that the best possible AUC is about 0.75.

    A number moves by `scale` standard deviations, and a category is drawn anew with the chance `scale / 2`.
    """
    copies = train[: len(train) // 2].copy()
    for name, values in copies.items():
        if pd.api.types.is_numeric_dtype(values):
            copies[name] = values + rng.normal(0, scale * values.std(), len(values))
        else:
            copies[name] = values.mask(rng.random(len(values)) < scale / 2, rng.permutation(values.to_numpy()))
    return pd.concat([copies, fresh[len(copies) :]])


def trial(table: Path, generator: str, seed: int) -> dict[str, Separation]:
    rng, (method, setting) = np.random.default_rng(seed), generator.split(":")
    rows, draft = pd.read_csv(table).sample(4 * ROWS, random_state=seed), draft_schema(table, keep_rare=True)
    train, holdout, reference, fresh = (rows[start : start + ROWS] for start in range(0, len(rows), ROWS))
    with workspace() as folder:
        made, *real = (folder / f"{name}.csv" for name in ("synthetic", "train", "holdout", "reference"))
        for path, part in zip(real, (train, holdout, reference), strict=True):
            part.to_csv(path, index=False)
        if method == "noise":
            memorised(train, fresh, float(setting), rng).to_csv(made, index=False)
        else:
            (schema := folder / "schema.toml").write_text(draft.text().replace("reviewed = false", ""))
            privacy = ["--no-privacy"] if setting == "off" else ["--epsilon", setting, "--state", folder / "state"]
            tabir(
                "synthesize", real[0], "--schema", schema, "--method", method, *privacy, "--rows", ROWS, "--out", made
            )
        tables = read_tables(made, *real, draft.schema, None)
    encode = Encoding(tables.synthetic.values, tables.reference.values, tables.is_category)
    targets = np.vstack([tables.train.values, tables.holdout.values])
    view = View(*map(encode, (targets, tables.synthetic.values, tables.reference.values)))
    scores = {"DCR": dcr(view), "DCR difference": dcr_difference(view)}
    for width in BANDWIDTHS:
        scores[f"DOMIAS, bandwidth {width}"] = domias(view, width)
        scores |= {f"Gen-LRA, bandwidth {width}, k = {k}": each for k, each in gen_lra_by_k(view, width, KS).items()}
    return {name: Separation(*np.split(each, 2)) for name, each in scores.items()}


def main() -> None:
    table, generators = Path(sys.argv[1]), sys.argv[2:] or GENERATORS
    print(f"Means of {TRIALS} splits: AUC +- its standard error, (TPR at 1% FPR), and the lead over DCR in AUC.")
    for generator in generators:
        trials = [trial(table, generator, seed) for seed in range(TRIALS)]
        aucs = pd.DataFrame([{name: each.auc()[0] for name, each in found.items()} for found in trials])
        print(generator)
        for name, auc in aucs.items():
            found, lead = np.mean([each[name].positives(0.01)[0] / ROWS for each in trials]), auc - aucs["DCR"]
            print(
                f"  {name:34}{auc.mean():.3f} +- {auc.sem():.3f} ({found:5.1%}) {lead.mean():+.3f} +- {lead.sem():.3f}"
            )


if __name__ == "__main__":
    main()
