"""Parses amounts of money, such as `$12.50`, `-$3`, `($3)` and `12,50 €`."""

import re
from typing import NamedTuple

# Unicode's currency signs, with those of East Asia in full width.
_SIGNS = r"$\u00a2-\u00a5\u058f\u09f3\u0e3f\u17db\u20a0-\u20c1\ufdfc\uff04\uffe0\uffe1\uffe5\uffe6"
# Few codes, since others also begin categories, as CAD does for coronary artery disease.
_CODES = {"USD": "US$", "EUR": "€", "GBP": "£", "CHF": "CHF"}
CURRENCY = rf"(?:[A-Z]{{0,2}}[{_SIGNS}]|{'|'.join(_CODES)})"
_BEFORE = re.compile(rf"(?P<sign>[+-]?)\s?(?P<currency>{CURRENCY})\s*(?P<number>[+-]?[\d.,].*)")
_AFTER = re.compile(rf"(?P<sign>)(?P<number>[+-]?[\d.,].*?)\s?(?P<currency>{CURRENCY})")
_BRACKETED = re.compile(rf"({CURRENCY}\s*)?\((.+)\)(\s?{CURRENCY})?")
_ANY_CURRENCY = re.compile(CURRENCY)


class Amount(NamedTuple):
    """A cell split into its number, still as text, and its currency."""

    number: str
    currency: str | None


def split_amount(text: str) -> Amount:
    """Separates the number from its currency. Text that is no amount is returned whole, with no currency."""
    if not _ANY_CURRENCY.search(text):
        return Amount(text, None)
    bracketed = _BRACKETED.fullmatch(text)  # as accountants write a negative amount
    bare = "".join(bracketed.groups("")) if bracketed else text
    if not (found := _BEFORE.fullmatch(bare) or _AFTER.fullmatch(bare)):
        return Amount(text, None)
    sign = ("-" if bracketed else "") + found["sign"]
    return Amount(sign + found["number"].strip(), _CODES.get(found["currency"], found["currency"]))
