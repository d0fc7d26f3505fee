"""What every audit ends in: a verdict that rests on two controls, `audit.json`, and a page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, computed_field

from tabir_core.storage import write_file, writing
from tabir_web.pages import render

Verdict = Literal["leaks", "no leak found", "inconclusive"]
Figures = dict[str, Any]

# What some audits write beside their report.
ATTACHMENTS = ("reconstruction.npz", "reconstruction.csv", "reconstruction.txt", "answers.csv")


class Control(BaseModel):
    """The attack on a case whose answer is known. A broken attack would otherwise look like safety."""

    case: str
    leaked: bool
    figures: Figures


class Findings(BaseModel):
    format: Literal[1] = 1
    audit: str
    leak_found: bool
    # One sentence, for someone who reads no further.
    headline: str
    attacker_knows: list[str]
    attacks: dict[str, Figures]
    baseline: Figures = {}
    must_leak: Control
    must_not_leak: Control
    details: Figures = {}
    # A reason, other than the controls, why finding nothing would show nothing.
    caveat: str = ""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict:
        if self.must_not_leak.leaked:
            return "inconclusive"
        if self.leak_found:
            return "leaks"  # which shows, better than any control, that the attack works
        return "no leak found" if self.must_leak.leaked and not self.caveat else "inconclusive"

    @property
    def title(self) -> str:
        return self.verdict.capitalize()

    @property
    def doubt(self) -> str:
        """Why the verdict is inconclusive; empty if it is not."""
        if self.must_not_leak.leaked:
            return f"The attack also seemed to succeed on {self.must_not_leak.case}, so its results cannot be trusted."
        if self.verdict == "inconclusive":
            return self.caveat or f"The attack also failed on {self.must_leak.case}, so its failure shows nothing."
        return ""


@dataclass(frozen=True)
class Audit:
    findings: Findings
    # What the template is given.
    page: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    # By default it is named after the audit.
    template: str = ""

    def write(self, out: Path) -> None:
        """Only the user may read the files, since they can hold records."""
        template = f"{self.template or self.findings.audit}.html"
        page = render("tabir_audit", template, findings=self.findings, **self.page)
        files: dict[str, str | bytes] = {
            **self.files,
            "report.html": page,
            "audit.json": self.findings.model_dump_json(indent=2) + "\n",
        }
        for name in ATTACHMENTS if (out / "audit.json").exists() else ():
            with writing(out):
                (out / name).unlink(missing_ok=True)  # an earlier audit's would pass for this one's
        for name, content in files.items():
            write_file(out / name, content, mode=0o600)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
