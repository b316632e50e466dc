"""The user, item and time of each rating in a file. CleverCSV finds the file's encoding and dialect."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import timezone
from itertools import chain
from pathlib import Path

import clevercsv
from dateutil.parser import isoparse

Row = tuple[int, list[str]]  # a line's number and its fields
Rating = tuple[str, str, int]

# The names that a header may give them, without case, spaces or dashes.
COLUMNS = {
    "user": ("userid", "user"),
    "item": ("movieid", "itemid", "movie", "item"),
    "timestamp": ("timestamp", "unixtimestamp", "time", "datetime", "date"),
}
WHOLE = re.compile(r"(\d+)(?:[.,]0*)?")
RATING = re.compile(r"\d{1,2}([.,]\d*)?|100")
MISSING = re.compile(
    r"|nan|n/?a|null|none|-?inf(inity)?|#.*[!?A]", re.IGNORECASE
)  # the last is #REF! or #N/A


def read(path: Path) -> Iterator[Rating]:
    """Raise `ValueError` with the cause, and its line if it has one."""
    try:
        table = enumerate(clevercsv.stream_table(path, num_chars=20_000), 1)
        rows = ((number, [field.strip() for field in row]) for number, row in table if "".join(row).strip())
        # A title or a spreadsheet's "sep=;" may come first.
        first = next((row for row in rows if sum(map(bool, row[1])) > 2), None)
        if first is None:
            raise ValueError("it is empty, or has fewer than 3 columns. If it is an archive, unpack it")
        yield from _by_name(first, rows) if _is_header(first) else _by_place(chain([first], rows))
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (UnicodeError, clevercsv.Error, clevercsv.exceptions.NoDetectionResult):
        raise ValueError(
            "it is not a table of text with one delimiter. If it is an archive, unpack it"
        ) from None


def _names(row: Row) -> list[str]:
    return [re.sub(r":.*|[\s_-]", "", name).lower() for name in row[1]]  # RecBole writes "user_id:token"


def _is_header(row: Row) -> bool:
    return sum(name in spellings for name in _names(row) for spellings in COLUMNS.values()) >= 2


def _by_name(header: Row, rows: Iterator[Row]) -> Iterator[Rating]:
    names, places = _names(header), []
    if "tag" in names and "rating" not in names:
        raise ValueError(f"line {header[0]}: the header is that of tags, not of ratings")
    for spellings in COLUMNS.values():
        name = next((name for name in spellings if name in names), None)
        if names.count(name) != 1:
            raise ValueError(
                f"line {header[0]}: the header needs one {spellings[0]} column, but is {header[1][:8]}"
            )
        places.append(names.index(name))
    for number, fields in rows:
        if len(fields) <= max(places) or any(fields[len(names) :]):
            raise ValueError(f"line {number}: expected the header's {len(names)} fields, got {len(fields)}")
        yield _rating(number, *(fields[place] for place in places))


def _by_place(rows: Iterator[Row]) -> Iterator[Rating]:
    """MovieLens's own order. Its "::", and a delimiter at the end of a line, make empty fields."""
    for number, fields in rows:
        if len(fields := [field for field in fields if field]) != 4:
            raise ValueError(
                f"line {number}: expected 4 fields with a user, item, rating and timestamp, got {len(fields)}"
            )
        user, item, rating, time = fields
        if not RATING.fullmatch(rating):
            raise ValueError(
                f"line {number}: without a header, the order of columns must be user, item, rating, "
                f"timestamp, but {rating!r} is no rating. Add a header that names the columns"
            )
        yield _rating(number, user, item, time)


def _rating(number: int, user: str, item: str, time: str) -> Rating:
    for column, text in (("user", user), ("item", item)):
        if MISSING.fullmatch(text):
            raise ValueError(f"line {number}: the {column} is missing, got {text!r}")
    return _id(user), _id(item), _seconds(number, time)


def _id(text: str) -> str:
    return str(int(whole[1])) if (whole := WHOLE.fullmatch(text)) else text


def _seconds(number: int, text: str) -> int:
    if whole := WHOLE.fullmatch(text):
        if int(whole[1]) >= 2**63:
            raise ValueError(f"line {number}: the timestamp must be below 2 ** 63, got {text}")
        return int(whole[1])
    with suppress(ValueError):
        moment = isoparse(text)
        return int(moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    # A spreadsheet's 8.81E+08 has lost the order of events, and 01/02/2024 may be in either month.
    raise ValueError(
        f"line {number}: the timestamp must be a whole number in plain digits, or a date such as "
        f"2024-01-31 18:05:00, got {text!r}"
    )
