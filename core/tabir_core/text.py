"""Makes text from files and peers safe to show."""

import logging
import re
from typing import Any

_UNSAFE = re.compile(
    "["
    r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # control characters, but for the tab and the line feed
    r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # marks that reorder the text around them
    r"\u2028\u2029"  # line and paragraph separators
    r"\ud800-\udfff"  # bytes of a file's name that are not UTF-8
    "]"
)


def escape_controls(text: str) -> str:
    """Spells out each character that could command a terminal or reorder a line, as in `\\u001b`.

    Strings in JSON and TOML use the same spelling, so a document in either keeps its meaning.
    """
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def escape_log_messages() -> None:
    """Escapes Tabir's own log records as they are made, for a program whose handlers are not Tabir's."""
    make = logging.getLogRecordFactory()

    def make_escaped(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if str(record.name).startswith("tabir") and _UNSAFE.search(message := record.getMessage()):
            record.msg, record.args = escape_controls(message), ()
        return record

    logging.setLogRecordFactory(make_escaped)
