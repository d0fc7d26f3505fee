"""MkDocs hooks. They write the reference pages from the code, and keep the site from loading anything remote.

A page asks for generated text with a line such as `<!-- generated: commands -->`.
"""

import ast
import inspect
import itertools
import json
import logging
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import click
import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import tabir
from tabir.cli import app
from tabir_core.job.roles import Role
from tabir_core.job.settings import Settings

ROOT = Path(__file__).parent.parent
# A strict build fails on any warning under this name.
log = logging.getLogger("mkdocs.hooks.tabir")

# The theme's script can fetch libraries on demand, which no scan of the pages would show. This makes a browser refuse.
POLICY = """<meta http-equiv="Content-Security-Policy" content="default-src 'self' 'unsafe-inline' data: blob:">"""
REMOTE = re.compile(r"""(?:<link\b[^>]*\bhref=|<\w[^>]*\bsrc=|url\(|@import )["']?((?:https?:)?//[^"')\s>]+)""")
ONLY_COVERED = {
    Role.SHARED_NOISE_ONLY: "with shared noise",
    Role.NOT_WITH_SHARED_NOISE: "without shared noise",
    Role.TRAINING_ONLY: "when training",
}


@dataclass(frozen=True)
class Key:
    """A key of the job file, with the name that the file gives it."""

    name: str
    field: FieldInfo
    meaning: str

    @property
    def table(self) -> type[BaseModel] | None:
        """The model of the keys below this one, or None if it holds a plain value."""
        return _model_in(self.field.annotation)


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)


def keys_of(model: type[BaseModel]) -> list[Key]:
    """Returns a model's keys. Python discards attribute docstrings, so their meanings are read from the source."""
    meanings = {}
    for owner in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(owner))).body
        for pair in itertools.pairwise(definition.body):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    meanings[name] = text
    return [Key(field.alias or name, field, meanings.get(name, "")) for name, field in model.model_fields.items()]


def job_keys(model: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    """Yields a table of the model's plain keys, and then a section for each table within it."""
    keys = keys_of(model)
    rows = [
        [f"`{key.name}`", _default(key.field), key.meaning or _choices(key.field), _in_digest(key.field)]
        for key in keys
        if not key.table
    ]
    yield _table(["key", "default", "meaning", "in the digest"], rows)
    for key in keys:
        if key.table:
            yield f"### `[{prefix}{key.name}]`"
            yield inspect.cleandoc(key.meaning or key.table.__doc__ or "")
            yield from job_keys(key.table, f"{prefix}{key.name}.")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    return "" if value in (None, [], {}) else f"`{json.dumps(value, default=str)}`"


def _choices(field: FieldInfo) -> str:
    return " or ".join(f"`{choice}`" for choice in get_args(field.annotation) if isinstance(choice, str))


def _in_digest(field: FieldInfo) -> str:
    roles = [role for roles in field.metadata if isinstance(roles, Role) for role in roles]
    if Role.PER_PARTY in roles:
        return "no"
    if Role.FILE in roles:
        return "yes; a file by its content"
    return next((when for role, when in ONLY_COVERED.items() if role in roles), "yes")


def commands(command: click.Command | None = None, name: str = "tabir") -> Iterator[str]:
    """Yields a section for each visible command, with its usage and its options."""
    command = command or typer.main.get_command(app)
    if name != "tabir":
        yield f"{'#' * len(name.split())} `{name}`"
        yield inspect.cleandoc(command.help or "")
    if isinstance(command, click.Group):
        for word, child in command.commands.items():
            if not child.hidden:
                yield from commands(child, f"{name} {word}")
        return
    shown = [parameter for parameter in command.params if not getattr(parameter, "hidden", False)]
    needed = [_spelling(each) for each in shown if each.required or isinstance(each, click.Argument)]
    yield f"```text\n{' '.join([name, *needed])}\n```"
    rows = [
        [f"`{_spelling(each)}`", _option_default(each), _option_meaning(each)]
        for each in shown
        if isinstance(each, click.Option) or each.help
    ]
    yield _table(["option", "default", "meaning"], rows)


def _spelling(parameter: click.Parameter) -> str:
    value = parameter.metavar or parameter.name.upper()
    if isinstance(parameter, click.Argument):
        return value
    return parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]} {value}"


def _option_default(parameter: click.Parameter) -> str:
    if parameter.required:
        return "required"
    value = getattr(parameter.default, "value", parameter.default)
    return "" if value is None or value is False else f"`{value}`"


def _option_meaning(parameter: click.Parameter) -> str:
    sentences = [parameter.help or ""]
    if choices := getattr(parameter.type, "choices", None):
        sentences.append(f"One of {', '.join(f'`{choice}`' for choice in choices)}.")
    if parameter.multiple and "repeated" not in sentences[0]:
        sentences.append("May be repeated.")
    return " ".join(sentences)


def api() -> Iterator[str]:
    """Yields an instruction to mkdocstrings for each public name."""
    # Most public names are defined in the other packages, which mkdocstrings must load to follow them.
    packages = sorted(path.parent.name for path in ROOT.glob("[!.]*/tabir_*/__init__.py"))
    names = [name for name in tabir.__all__ if name != "testing"]
    names += [f"testing.{name}" for name in tabir.testing.__all__]
    for name in sorted(names, key=lambda name: name[0].isupper()):
        yield f"::: tabir.{name}\n    options:\n      preload_modules: {packages}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows] if rows else []
    return "\n".join(f"| {' | '.join(' '.join(cell.split()) for cell in line)} |" for line in lines)


def on_page_markdown(markdown: str, **_: Any) -> str:
    writers = {"job keys": job_keys, "commands": commands, "api": api}
    return re.sub(r"<!-- generated: (.+) -->", lambda marker: "\n\n".join(writers[marker[1]]()), markdown)


def on_post_page(html: str, **_: Any) -> str:
    return html.replace("<head>", f"<head>{POLICY}", 1)


def on_post_build(config: Any) -> None:
    site = Path(config.site_dir)
    for path in [*site.rglob("*.html"), *site.rglob("*.css")]:
        for address in REMOTE.findall(path.read_text(encoding="utf-8")):
            log.warning("%s loads %s from another host.", path.relative_to(site), address)
