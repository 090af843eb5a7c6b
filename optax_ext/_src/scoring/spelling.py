"""How a name, a category and a number are spelt, for one Python value at a time.

`io.features.cells` applies the same tables to whole columns. A category's text is what gets
hashed, so it may never change. The patterns mean the same to Python and to Polars.
"""

import contextlib
import datetime
import decimal
import math
import numbers
import re
import unicodedata
from typing import Any, NamedTuple

import numpy as np

CANONICAL_SPELLINGS = {
    **dict.fromkeys(["NaN", "nan", "NAN"], ""),
    **dict.fromkeys(["True", "TRUE"], "true"),
    **dict.fromkeys(["False", "FALSE"], "false"),
    "-0": "0",
}
# Only with a signed exponent, since `12e34` may be a hexadecimal name.
SCIENTIFIC = r"^-?[0-9](?:\.[0-9]{1,20})?[eE][+-][0-9]{1,3}$"
WHOLE_DECIMAL = r"^(-?[0-9]+)\.0+$"
LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)
_TYPES_WITH_TEXT = (str, numbers.Number, np.bool_, datetime.date, datetime.time)
MAX_QUOTED_CHARACTERS = 60  # Of a cell, in an error message.
STARTS_AS_A_NUMBER = r"^[-+]?\.?[0-9]"  # In Vowpal Wabbit's format, such a value is no text.
MIDNIGHT = " 00:00:00"
# In lower case. Among categories these may be real names, such as Namibia's.
MISSING_MARKERS = ("", "nan", "na", "n/a", "#n/a", "null", "none", r"\n")
BOOLEANS = {"true": "1", "false": "0"}


class NumberStyle(NamedTuple):
    pattern: str
    replacements: dict[str, str]  # Applied in order, they give the number as Python writes it.


_GROUP_MARKS = " \xa0\u202f'’"
_LEADING_GROUP = "[1-9][0-9]{0,2}"
DECIMAL_COMMA = NumberStyle(
    rf"^[-+]?(?:[0-9]+|{_LEADING_GROUP}(?:[.{_GROUP_MARKS}][0-9]{{3}})+),[0-9]+(?:e[-+]?[0-9]+)?$",
    {**dict.fromkeys("." + _GROUP_MARKS, ""), ",": "."},
)
GROUPED_DIGITS = NumberStyle(
    rf"^[-+]?{_LEADING_GROUP}(?:[,{_GROUP_MARKS}][0-9]{{3}})+(?:\.[0-9]+)?$",
    dict.fromkeys("," + _GROUP_MARKS, ""),
)
_CURRENCY = "[$€£¥₹]"
# Patterns and their replacements, which take off a currency sign and divide a percentage by 100.
UNITS = ((rf"\s?{_CURRENCY}$|^{_CURRENCY}\s?", ""), (rf"^-{_CURRENCY}\s?", "-"), (r"\s?%$", "e-2"))
ONE_GROUP = rf"^[-+]?{_LEADING_GROUP}[.,][0-9]{{3}}$"  # Its mark could be of either kind.

# Unicode's White_Space, which Polars strips. Python's `strip` takes four control codes as well.
_WHITE_SPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_is_scientific = re.compile(SCIENTIFIC).match
_as_whole_decimal = re.compile(WHOLE_DECIMAL).match
_PANDAS_MISSING = ("NAType", "NaTType")


def canonical(name: str) -> str:
    """Returns a column's name as it is hashed."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def written_out(scientific: str) -> str:
    return format(decimal.Decimal(scientific).normalize(), "f")


def category_text(text: str) -> str:
    """Returns the text to hash, which is empty for a cell that is no feature."""
    text = text.strip(_WHITE_SPACE)
    if not text.isascii():
        return unicodedata.normalize("NFC", text)
    if not text.isalnum():
        text = written_out(text) if _is_scientific(text) else text
        text = whole[1] if (whole := _as_whole_decimal(text)) else text
    return CANONICAL_SPELLINGS.get(text, text)


def has_text(kind: type) -> bool:
    """Returns whether a CSV file would hold such a value as its `str`."""
    return issubclass(kind, _TYPES_WITH_TEXT) or kind.__name__ in ("Interval", "Period", "UUID")


def is_missing(value: Any) -> bool:
    return value is None or type(value).__name__ in _PANDAS_MISSING


def number(value: Any) -> float:
    """Returns a cell's number, or NaN if it is missing. Other text raises `ValueError`."""
    if is_missing(value):
        return math.nan
    if isinstance(value, numbers.Real):
        return float(value)
    text = str(value).strip().lower()
    if text in MISSING_MARKERS:
        return math.nan
    with contextlib.suppress(ValueError):
        return float(BOOLEANS.get(text, text))
    for pattern, replacement in UNITS:
        text = re.sub(pattern, replacement, text, count=1)
    styles = [style for style in (DECIMAL_COMMA, GROUPED_DIGITS) if re.match(style.pattern, text)]
    if len(styles) == 1:
        for old, new in styles[0].replacements.items():
            text = text.replace(old, new)
    return float(text)
