"""TOML files as pydantic models, with errors that name the key."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import tomli_w
from pydantic import BaseModel, ConfigDict, ValidationError

from tabir_core.errors import InputError
from tabir_core.storage import read_file

MAX_BYTES = 8 << 20

Model = TypeVar("Model", bound=BaseModel)


class Table(BaseModel):
    """A TOML table in which an unknown key or a value of the wrong type is an error."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


def read_toml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is not a job or a schema.")
    try:
        return tomllib.loads(read_file(path).decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None


def toml_text(content: Mapping[str, Any]) -> str:
    """For a person to edit, so short lists stay on one line."""

    def joined(found: re.Match[str]) -> str:
        line = f"[{', '.join(item.strip().removesuffix(',') for item in found[1].split(chr(10)))}]"
        return line if len(line) < 100 else found[0]

    return re.sub(r"\[\n((?:    .*,\n)*    .*,)\n\]", joined, tomli_w.dumps(content))


def validate(model: type[Model], content: Mapping[str, Any], source: object, table: str = "") -> Model:
    """`table` is where `content` stands in its file, when it is not the whole."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        problems = [_describe(problem, model, table) for problem in error.errors()]
        raise InputError(f"{source}: {'; '.join(dict.fromkeys(problems))}.") from None


def _describe(problem: Mapping[str, Any], model: type[BaseModel], table: str) -> str:
    location = problem["loc"]
    key = ".".join(str(part) for part in (table, *location) if part != "")
    match problem["type"]:
        case "missing":
            return f"{key} is required"
        case "extra_forbidden":
            known = _keys_beside(model, location)
            close = difflib.get_close_matches(str(location[-1]).lower(), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"known here: {', '.join(known) or 'none'}"
            return f"{key} is not a known key ({hint})"
        case "value_error":
            return f"{key}: {problem['ctx']['error']}" if key else str(problem["ctx"]["error"])
        case "model_type" | "dict_type":
            return f"{key} should be a table, such as [{key}]"
        case _:
            return f"{key} {problem['msg'].removeprefix('Input ')}, not {problem['input']!r:.60}"


def _keys_beside(model: type[BaseModel], location: tuple[str | int, ...]) -> list[str]:
    kind: Any = model
    for part in location[:-1]:
        is_table = isinstance(kind, type) and issubclass(kind, BaseModel)
        kind = kind.model_fields[str(part)].annotation if is_table else get_args(kind)[-1]
    return [field.alias or name for name, field in kind.model_fields.items()]
