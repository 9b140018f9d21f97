"""Counts, times and names, as programs and spreadsheets write them. Each raises ValueError with the cause."""

import math
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*")
_ZERO_DECIMALS = re.compile(r"[.,]0{1,2}$")
_DATE = re.compile(r"(\d{1,4})[-/.](\d{1,2})[-/.](\d{1,4})(?!\d)")
_TIME = re.compile(
    r"[T,\s]+(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s*([AP]M)?\s*(?:Z|UTC|GMT)?([+-][\d:]{2,5})?", re.I
)
_MAX_COUNT = 2**31


def count(value: object) -> int:
    """Counts are whole, so `1,234` and `1.234` can only be grouped digits."""
    if isinstance(value, str):
        text = _ZERO_DECIMALS.sub("", value.strip())
        value = re.sub(r"\D", "", text) if _GROUPED.fullmatch(text) else text
    whole = number(value)
    if not (whole.is_integer() and 0 <= whole < _MAX_COUNT):
        raise ValueError("it is not a count of tokens")
    return int(whole)


def number(value: object) -> float:
    try:
        result = float(value) if isinstance(value, int | float | str) and not isinstance(value, bool) else math.nan
    except (ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise ValueError("it is not a number")
    return result


def thousands_marks(counts: Iterable[object]) -> set[str]:
    """What a file puts between groups of digits, as its counts show."""
    return {grouped[1] for text in counts if isinstance(text, str) and (grouped := _GROUPED.fullmatch(text.strip()))}


def milliseconds(value: object, marks: set[str]) -> float:
    """A time may have decimals, so `2.500` is in thousands only if the point is among the file's `marks`."""
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(value.strip())):
        if grouped[1] in marks or grouped[2] or grouped[1] not in ",.":
            return float(re.sub(r"\D", "", value))
        if grouped[1] == ",":
            raise ValueError("the comma could mark thousands or decimals; write whole milliseconds with no comma")
    return number(value)


def delay(value: object) -> float:
    """Seconds, from milliseconds."""
    if isinstance(value, str) and (grouped := _GROUPED.fullmatch(value.strip())):
        if grouped[1] == "." and not grouped[2]:
            raise ValueError("the point could mark thousands or decimals; write whole milliseconds with no point")
        value = count(value)
    if (pause := number(value)) < 0:
        raise ValueError("it is below 0")
    return pause / 1000


def priority(value: object) -> int:
    if not (whole := number(value.replace("\u2212", "-") if isinstance(value, str) else value)).is_integer():
        raise ValueError("it is not a whole number")
    return int(whole)


def name(value: object) -> str:
    """Of a session or a tenant. It is sent in a header and shown in a table, so control characters are escaped."""
    if not isinstance(value, str | int | float):
        raise ValueError("it is not a name")
    return text if (text := str(value).strip()).isprintable() else ascii(text)[1:-1]


def is_day_first(texts: Iterable[object]) -> bool:
    """Decides once for a whole column how `01/02/2024` is meant. Within a single day it makes no difference."""
    dates = {match.groups() for text in texts if (match := _DATE.match(str(text).strip())) and len(match[1]) <= 2}
    if any(int(first) > 12 for first, _, _ in dates):
        return True
    if len(dates) > 1 and not any(int(second) > 12 for _, second, _ in dates):
        raise ValueError(f"{'/'.join(min(dates))} could be day or month first; write dates as YYYY-MM-DD")
    return False


def moment(value: object, day_first: bool) -> float:
    """Seconds since 1970, from a date and a time, or from Unix time in seconds or milliseconds."""
    text = str(value).strip()
    date = _DATE.match(text)
    if date is None and re.fullmatch(r"(\d{10}|\d{13})(\.\d+)?", text):
        return float(text) if float(text) < 1e10 else float(text) / 1000
    time = _TIME.fullmatch(text, date.end()) if date else None
    if date is None or time is None:
        raise ValueError("it is not a time such as 2023-11-16 18:17:03.979")
    year, month, day = map(int, date.groups())
    if len(date[1]) <= 2:
        month, day, year = (month, year, day) if day_first else (year, month, day)
    hour, minute, second, half, zone = time.groups()
    hours = int(hour) % 12 + 12 * (half.upper() == "PM") if half else int(hour)
    offset = datetime.fromisoformat(f"2000-01-01T00:00{zone}").utcoffset() if zone else None
    start = datetime(year if year > 99 else 2000 + year, month, day, hours, int(minute), tzinfo=UTC)
    return (start - (offset or timedelta())).timestamp() + float((second or "0").replace(",", "."))
