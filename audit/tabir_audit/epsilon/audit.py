"""`tabir audit epsilon`: the job's own sampling, clipping, noise and masking, on a model made to leak all it can."""

import logging
import secrets

import numpy as np
import torch

from tabir_audit import charts
from tabir_audit.epsilon import probe
from tabir_audit.epsilon.bound import best_bound
from tabir_audit.findings import Audit, Control, Figures, Findings
from tabir_audit.rates import Separation
from tabir_core.data.records import TensorRecords
from tabir_core.errors import InputError
from tabir_core.job.job import Job
from tabir_core.job.keys import DataSettings, ModelSettings, StrategySettings
from tabir_simulation.subject import Runner, among, without_masking

log = logging.getLogger(__name__)

MOST_SITES = 8
# A canary's gradient, in clips. If clipping fails, it towers over the noise.
LOUDNESS = 100
# Sites add the least noise that they can for this.
HARDLY_ANY_NOISE = 1e9


def audit_epsilon(job: Job, run: Runner, rows: int) -> Audit:
    """`rows` is a site's, and sets the sample rate of local noise. Each row is a canary."""
    settings, claim = job.settings, job.settings.privacy.epsilon
    if settings.task != "train":
        raise InputError(f'This audit is of DP-SGD, and {job.path} has task = "{settings.task}".')
    if not settings.guarantee:
        raise InputError(f'{job.path} has privacy.mode = "off", so it claims no epsilon to audit.')
    # Local noise must hold for a site alone; shared noise, in the smallest sum that can be unmasked.
    sites = min(settings.quorum, MOST_SITES) if settings.guarantee.sharers > 1 else 1
    probing = _probing(job, sites, canaries := sites * rows)

    def trial(job: Job, *, planted: bool = True) -> Figures:
        is_in = np.random.default_rng(secrets.randbits(128)).random(canaries) < 0.5
        places = torch.where(torch.from_numpy(is_in & planted), torch.arange(canaries), canaries + probe.IDLE)
        targets, watcher = torch.full((rows,), LOUDNESS * settings.privacy.clip / 2), probe.Watcher(job.settings, rows)
        run(job, [TensorRecords(part[:, None], targets) for part in places.split(rows)], watcher)
        scores, delta = watcher.scores, settings.privacy.delta
        return Separation(scores[is_in], scores[~is_in]).figures(delta) | best_bound(scores, is_in, delta)

    log.info("Running the job's %d rounds on %d canaries, then the two controls.", settings.training.rounds, canaries)
    found = trial(probing)
    quiet = trial(probing.changed(privacy={"epsilon": HARDLY_ANY_NOISE}))
    empty = trial(probing, planted=False)
    bound, reach, chance = (each["epsilon_lower_bound"] for each in (found, quiet, empty))
    findings = Findings(
        audit="epsilon",
        leak_found=bound > claim,
        headline=f"The attack shows that epsilon is at least {bound:.2f}, and the job claims at most {claim:g}."
        + f" These canaries can show no more than {reach:.2f}: raise --rows." * (bound <= claim and reach <= claim),
        attacker_knows=[
            "what the coordinator saw in every round",
            "every canary, which it designed, but not which of them were trained on",
        ],
        attacks={"canaries": found},
        must_leak=Control(case="the same job with hardly any noise", leaked=reach > claim, figures=quiet),
        must_not_leak=Control(case="a run that was given no canary", leaked=chance > min(claim, 1), figures=empty),
        details={
            "claim": claim,
            "delta": settings.privacy.delta,
            "mode": settings.privacy.mode,
            "canaries": canaries,
            "sites": sites,
        },
    )
    bounds = {"This job": bound, "With hardly any noise": reach, "With no canary": chance}
    return Audit(findings, {"chart": charts.bars(bounds, "epsilon is at least", ("the job's claim", claim))})


def _probing(job: Job, sites: int, canaries: int) -> Job:
    """What follows the noise cannot change epsilon, so the optimiser and the strategy are the plainest."""
    replaced = {
        "model": ModelSettings(factory=f"{probe.__file__}:build", args={"canaries": canaries}),
        "data": DataSettings(outputs=1),
        "strategy": StrategySettings(),
    }
    job = Job(job.path, job.settings.model_copy(update=replaced))
    training: dict[str, object] = {
        "optimizer": "sgd",
        "learning_rate": 1e-3,
        "momentum": 0.0,
        "weight_decay": 0.0,
        "precision": "full",
    }
    training |= dict.fromkeys(["schedule", "warmup_rounds", "class_weights", "noise_drift"])
    job = job.changed(training=training, privacy={"unit": None})
    return among(job if job.settings.steps_at_coordinator else without_masking(job), sites)
