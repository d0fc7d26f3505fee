"""A job: its settings, its schema, and the files that it names."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tomli_w

from tabir_core.data.schema import Schema
from tabir_core.errors import InputError
from tabir_core.job.settings import DataSettings, Settings
from tabir_core.job.toml import read_toml, validate


@dataclass(frozen=True)
class Job:
    path: Path
    settings: Settings
    schema: Schema | None = None

    @classmethod
    def load(cls, path: Path, overrides: Sequence[str] = ()) -> "Job":
        """Each override is `table.key=value`."""
        content = read_toml(path)
        for override in overrides:
            _override(content, override)
        settings = validate(Settings, content, path)
        if settings.data.schema_file is None:
            return cls(path, settings)
        schema_path = path.parent / settings.data.schema_file
        schema = validate(Schema, read_toml(schema_path), schema_path)
        if settings.private and not schema.reviewed:
            raise InputError(
                f"{schema_path} is a draft made from records. Check that its bounds and categories are public "
                "knowledge, then remove the line `reviewed = false`."
            )
        if problem := schema.problem_with_label(settings.data.label or ""):
            raise InputError(f"{path}: data.label {problem}.")
        return cls(path, settings, schema)

    def locate(self, relative: str) -> Path:
        return self.path.parent / relative

    def with_data(self, data: DataSettings) -> "Job":
        return replace(self, settings=self.settings.model_copy(update={"data": data}))

    def changed(self, **tables: Mapping[str, Any]) -> "Job":
        """With these tables' keys set, or where they are None back at their defaults."""
        content = self.settings.model_dump(by_alias=True, exclude_unset=True)
        for name, table in tables.items():
            content[name] = {
                key: value for key, value in (content.get(name, {}) | dict(table)).items() if value is not None
            }
        return replace(self, settings=validate(Settings, content, self.path))

    def ignored_keys(self) -> list[str]:
        """Those that the file gives although its privacy mode has no use for them."""
        keys = (key.split(".") for key in self.settings.unused_keys)
        return [f"{table}.{name}" for table, name in keys if name in getattr(self.settings, table).model_fields_set]

    def files(self) -> dict[str, str]:
        """The job and its schema as a run folder keeps them, with every default written out."""
        content = self.settings.model_dump(by_alias=True, exclude_none=True)
        for key in self.settings.unused_keys:
            table, name = key.split(".")
            content[table].pop(name, None)
        if self.schema is None:
            return {"job.toml": tomli_w.dumps(content)}
        content["data"]["schema"] = "schema.toml"
        schema = self.schema.model_dump(exclude_defaults=True)
        return {"job.toml": tomli_w.dumps(content), "schema.toml": tomli_w.dumps(schema)}


def _override(content: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    *tables, last = key.strip().split(".")
    for table in tables:
        content = content.setdefault(table, {})
        if not isinstance(content, dict):
            raise InputError(f"--set {override}: {table} is not a table.")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as training.rounds=5, not {override!r}.")
    try:
        content[last] = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        content[last] = text.strip()  # the shell has eaten a string's quotes
