"""Tells a person how a run ended."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from tabir.cli.logs import is_json, out
from tabir_core.errors import RunError

if TYPE_CHECKING:
    from tabir_core.summary import Summary

log = logging.getLogger(__name__)


def conclude(summary: "Summary", files: Path, failure: type[RunError] = RunError) -> None:
    """Prints the result, or raises `failure`. `files` is where to look for more."""
    from tabir_deployment.monitoring.inspection import figures

    ending = summary.ending
    if summary.failed:
        kept = f" {files.parent} holds the result as of round {summary.model_round}." * bool(summary.rounds_completed)
        raise failure(ending + kept)
    if summary.model_round != summary.rounds_completed:
        ending += f" The model of round {summary.model_round}, the best, is kept."
    line = f"{ending}  {figures(summary.metrics, summary.privacy.epsilon, summary.intervals)}"
    if is_json():
        log.info(
            "%s",
            line,
            extra={"fields": {"event": "end"} | summary.model_dump(exclude={"format", "sites", "site_scores"})},
        )
    else:
        out.print(line, style="bold")
        sources = dict.fromkeys(summary.metric_sources.values())
        for source in sources if len(sources) > 1 else ():
            out.print(f"From {source}: {', '.join(n for n, own in summary.metric_sources.items() if own == source)}.")
        out.print(f"See {files}")
