"""A run's report: one HTML file that opens offline."""

from pathlib import Path

from tabir_core.job.settings import Settings
from tabir_core.job.toml import read_toml, validate
from tabir_core.pages import render
from tabir_core.storage import write_file
from tabir_core.summary import MEANINGS
from tabir_server.run_folder import RunFolder

MOST_SITES = 200
TITLES = {"accuracy": "Accuracy", "loss": "Loss", "rmse": "Root mean squared error", "mae": "Mean absolute error"}


def write_report(run: Path) -> Path:
    from tabir.report.charts import curve  # matplotlib is slow to import, and a site never needs it

    folder = RunFolder(run)
    summary, records = folder.summary(), folder.records()
    settings = validate(Settings, read_toml(run / "job.toml"), run / "job.toml")
    charts = {
        TITLES.get(name, name): curve({r.round: r.metrics[name] for r in records if name in r.metrics})
        for name in summary.metrics
        if records
    }
    if settings.private and records:
        charts["Epsilon spent"] = curve(
            {0: 0.0} | {r.round: r.epsilon or 0.0 for r in records}, settings.privacy.epsilon
        )
    rounds_by_site = dict.fromkeys(summary.sites, 0)
    for site in (site for record in records for site in record.sites):
        rounds_by_site[site] += 1
    page = render(
        __name__,
        "run.html",
        name=run.resolve().name,
        summary=summary,
        settings=settings,
        ending=MEANINGS[summary.stop_reason],
        titles=TITLES,
        charts=charts,
        rounds_by_site=rounds_by_site,
        most_sites=MOST_SITES,
        seconds=sum(record.seconds for record in records),
        job=(run / "job.toml").read_text("utf-8"),
    )
    write_file(run / "report.html", page)
    return run / "report.html"
