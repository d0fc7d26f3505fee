import runpy
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import Field

from support.manual import ROOT
from tabir_core.job.roles import Role
from tabir_core.job.settings import Settings, keys_with
from tabir_core.job.toml import Table

hooks = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/hooks.py")))


class Inner(Table):
    """An inner table."""

    file_name: Annotated[str, Role.FILE] = Field(alias="file")
    """On two
    lines."""


class Outer(Table):
    title: Annotated[str, Role.PER_PARTY] = "a"
    """A string."""
    options: dict[str, int] = Field(default_factory=dict)
    """A dict."""
    inner: Inner | None = None
    """Said beside the field."""


def keys_in(model, prefix=""):
    for key in hooks.keys_of(model):
        yield from keys_in(key.table, f"{prefix}{key.name}.") if key.table else [(prefix + key.name, key)]


def test_every_job_key_says_what_it_means():
    assert not [name for name, key in keys_in(Settings) if not key.meaning]


def test_the_page_and_the_digest_leave_out_the_same_keys():
    left_out = [name for name, key in keys_in(Settings) if hooks._in_digest(key.field) == "no"]

    assert sorted(left_out) == sorted(keys_with(Role.PER_PARTY))


def test_plain_keys_and_tables_are_both_listed():
    lines = "\n".join(hooks.job_keys(Outer)).splitlines()

    assert [line for line in lines if not line.startswith(("| key", "| ---"))] == [
        '| `title` | `"a"` | A string. | no |',
        "| `options` |  | A dict. | yes |",
        "### `[inner]`",
        "Said beside the field.",
        "| `file` | required | On two lines. | yes; a file by its content |",
    ]


def test_commands_are_listed_unless_hidden():
    page = hooks.on_page_markdown("<!-- generated: commands -->")

    assert "### `tabir certs issue`" in page
    assert "tabir predict RUN FILE --out CSV" in page
    assert "provision" not in page


@pytest.mark.parametrize(
    ("html", "is_remote"),
    [
        ('<script defer src="https://example.org/a.js"></script>', True),
        ('<link rel="stylesheet" href="//example.org/a.css">', True),
        ("<style>a { background: url('http://example.org/a.png') }</style>", True),
        ('<a href="https://example.org"><img src="../a.png"></a>', False),
    ],
)
def test_the_build_warns_of_what_loads_from_another_host(html, is_remote, tmp_path, caplog):
    (tmp_path / "page.html").write_text(html)
    hooks.on_post_build(SimpleNamespace(site_dir=tmp_path))

    assert bool(caplog.records) == is_remote
