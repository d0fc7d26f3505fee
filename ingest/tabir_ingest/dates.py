"""Parses dates as people spell them into seconds since 1970, with NaN for text that is no date."""

import math
import re
import warnings

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from tabir_core.data.schema import Column

# Stands for a date whose two-digit year fits the bounds more than once.
SEVERAL_CENTURIES = math.inf
FULL_YEAR = re.compile(r"(1[6-9]|2[0-2])\d\d")


def parse_dates(texts: list[str], column: Column) -> list[NDArray[np.float64]]:
    """Parses the texts twice, and returns both results: month first, then day first."""
    iso = _seconds(_to_datetime(texts, "ISO8601"))
    if column.format:
        given = _fix_century(_to_datetime(texts, column.format), np.full(len(texts), "%y" in column.format), column)
        return [np.where(np.isnan(given), iso, given)] * 2
    if np.isfinite(iso).all():
        return [iso.copy()] * 2
    # pandas swaps day and month where the order asked for is impossible, which here is evidence against that order.
    parts = pd.Series(texts).str.extract(r"^(\d{1,2})[./-](\d{1,2})[./-]").astype(float).to_numpy()
    has_date = np.array([len(re.findall(r"\d+|[^\W\d]{3,}", text)) >= 3 for text in texts])
    is_short = np.array([not FULL_YEAR.search(text) for text in texts])
    found = []
    for dayfirst, month in ((False, parts[:, 0]), (True, parts[:, 1])):
        loose = _fix_century(_to_datetime(texts, "mixed", dayfirst=dayfirst), is_short, column)
        found.append(np.where(np.isfinite(iso), iso, np.where(has_date & ~(month > 12), loose, np.nan)))
    return found


def _fix_century(parsed: "pd.Series[pd.Timestamp]", is_short: NDArray[np.bool_], column: Column) -> NDArray[np.float64]:
    """Converts dates to seconds, moving each two-digit year to the century that is nearest to the column's bounds."""
    found = _seconds(parsed)
    low, high = column.bounds
    short = np.flatnonzero(is_short & (np.abs(found) < 4e9))  # as far from 1970 as pandas' own guess can be
    choices = np.stack([_seconds(parsed.iloc[short] + pd.DateOffset(years=years)) for years in (-100, 0, 100)])
    outside = np.maximum(low - choices, choices - high)
    nearest = choices[outside.argmin(0), np.arange(len(short))]
    found[short] = np.where((outside < 0).sum(0) > 1, SEVERAL_CENTURIES, nearest)
    return found


def _to_datetime(texts: list[str], spelling: str, *, dayfirst: bool = False) -> "pd.Series[pd.Timestamp]":
    with warnings.catch_warnings(action="ignore"):
        return pd.to_datetime(pd.Series(texts), format=spelling, dayfirst=dayfirst, errors="coerce", utc=True)


def _seconds(parsed: "pd.Series[pd.Timestamp]") -> NDArray[np.float64]:
    since = parsed.dt.tz_localize(None).to_numpy().astype("datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(since / np.timedelta64(1, "s"), np.float64)
