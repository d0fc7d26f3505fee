"""Reports on runs, each one HTML file that opens offline. matplotlib is slow, so it is imported when one is due."""

from collections.abc import Sequence
from pathlib import Path

from tabir_core.storage import write_file


def write_report(run: Path, out: Path | None = None) -> Path:
    from tabir_web.report.run import run_page
    from tabir_web.report.stored import StoredRun

    write_file(out := out or run / "report.html", run_page(StoredRun.read(run)))
    return out


def write_comparison(runs: Sequence[Path], out: Path) -> Path:
    from tabir_web.report.comparison import comparison_page
    from tabir_web.report.stored import StoredRun

    write_file(out, comparison_page([StoredRun.read(run) for run in runs]))
    return out
