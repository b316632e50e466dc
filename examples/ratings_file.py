"""The user, item and time of each rating in a file. Libraries find the file's encoding and dialect."""

import csv
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from datetime import timezone
from itertools import chain, islice
from pathlib import Path

import chardet
import clevercsv
from dateutil.parser import isoparse

Row = tuple[int, list[str]]  # a line's number and its fields
Rating = tuple[str, str, float]  # the time is in seconds

# The names that a header may give them, without case, spaces or dashes.
COLUMNS = {
    "user": ("userid", "user"),
    "item": ("movieid", "itemid", "movie", "item"),
    "timestamp": ("timestamp", "unixtimestamp", "time", "datetime", "date"),
}
WHOLE = re.compile(r"(\d+)(?:[.,]0*)?")
COMPACT_DATE = re.compile(r"((?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d)((?:\d\d){0,3})(?:[.,]0*)?")
SERIAL_DATE = re.compile(r"(3[3-9]|4\d|5[0-4])\d{3}([.,]0*)?")  # a spreadsheet's days from 1990 to 2050
LAST_SECOND = 10**11  # in the year 5138. As milliseconds, it is in 1973
RATING = re.compile(r"\d{1,2}([.,]\d*)?|100")
MISSING = re.compile(
    r"|nan|n/?a|null|none|-?inf(inity)?|#.*[!?A]", re.IGNORECASE
)  # the last is #REF! or #N/A
NO_TABLE = "it is not a table of text with one delimiter. If it is an archive, unpack it"


def read(path: Path) -> Iterator[Rating]:
    """Raise `ValueError` with the cause, and its line if it has one."""
    try:
        rows = _rows(path)
        # A title or a spreadsheet's "sep=;" may come first.
        first = next((row for row in rows if sum(map(bool, row[1])) > 2), None)
        if first is None:
            raise ValueError("it is empty, or has fewer than 3 columns. If it is an archive, unpack it")
        yield from _ratings(_by_name(first, rows) if _is_header(first) else _by_place(chain([first], rows)))
    except OSError as error:
        raise ValueError(error.strerror) from None
    except (UnicodeError, clevercsv.Error):
        raise ValueError(NO_TABLE) from None


def _rows(path: Path) -> Iterator[Row]:
    encoding = chardet.detect(path.read_bytes(), max_bytes=sys.maxsize)["encoding"]
    with path.open(encoding=encoding, newline="") as file:
        dialect = clevercsv.Detector().detect(file.read(20_000))
        if dialect is None:
            raise ValueError(NO_TABLE)
        if not dialect.delimiter:
            return
        file.seek(0)
        # Quotes may first come after the sample. Without `strict`, a stray one would swallow rows.
        quote, escape = dialect.quotechar or '"', dialect.escapechar or None
        table = csv.reader(file, delimiter=dialect.delimiter, quotechar=quote, escapechar=escape, strict=True)
        number = 1
        try:
            for row in table:
                if "".join(row).strip():
                    yield number, [field.strip() for field in row]
                number = table.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {number}: a field that opens with a quote must end with one, and double any inside "
                f"it ({error})"
            ) from None


def _names(row: Row) -> list[str]:
    return [re.sub(r":.*|[\s_-]", "", name).lower() for name in row[1]]  # RecBole writes "user_id:token"


def _is_header(row: Row) -> bool:
    return sum(name in spellings for name in _names(row) for spellings in COLUMNS.values()) >= 2


def _by_name(header: Row, rows: Iterator[Row]) -> Iterator[Row]:
    names, places = _names(header), []
    if "tag" in names and "rating" not in names:
        raise ValueError(f"line {header[0]}: the header is that of tags, not of ratings")
    for column, spellings in COLUMNS.items():
        found = [place for place, name in enumerate(names) if name in spellings]
        if not found:
            raise ValueError(
                f"line {header[0]}: the header needs one {spellings[0]} column, but is {header[1][:8]}"
            )
        if len(found) > 1:
            raise ValueError(
                f"line {header[0]}: each of {[header[1][place] for place in found]} could be the {column}. "
                "Rename or remove all but one"
            )
        places += found
    for number, fields in rows:
        if len(fields) <= max(places) or any(fields[len(names) :]):
            raise ValueError(f"line {number}: expected the header's {len(names)} fields, got {len(fields)}")
        yield number, [fields[place] for place in places]


def _by_place(rows: Iterator[Row]) -> Iterator[Row]:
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
        yield number, [user, item, time]


def _ratings(rows: Iterator[Row]) -> Iterator[Rating]:
    """A count of seconds may look like 20240131 by chance, but most of a file's do not."""
    sample = list(islice(rows, 1000))
    if sample and all(SERIAL_DATE.fullmatch(time) for _, (_, _, time) in sample):
        number, (_, _, time) = sample[0]
        raise ValueError(
            f"line {number}: timestamps such as {time} may be a spreadsheet's days, or seconds. Write them "
            "as dates such as 2024-01-31, or as seconds since 1970"
        )
    compact = 2 * sum(bool(COMPACT_DATE.fullmatch(time)) for _, (_, _, time) in sample) > len(sample)
    for number, (user, item, time) in chain(sample, rows):
        for column, text in (("user", user), ("item", item)):
            if MISSING.fullmatch(text):
                raise ValueError(f"line {number}: the {column} is missing, got {text!r}")
        yield _id(user), _id(item), _compact_date(number, time) if compact else _seconds(number, time)


def _id(text: str) -> str:
    return str(int(whole[1])) if (whole := WHOLE.fullmatch(text)) else text


def _compact_date(number: int, text: str) -> float:
    if date := COMPACT_DATE.fullmatch(text):
        with suppress(ValueError):
            return _iso_date(f"{date[1]}T{date[2] or '00'}")
    raise ValueError(
        f"line {number}: the timestamp must be a date such as 20240131, as the others are, got {text!r}"
    )


def _iso_date(text: str) -> float:
    moment = isoparse(text)
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _seconds(number: int, text: str) -> float:
    if whole := WHOLE.fullmatch(text):
        time: float = int(whole[1])
        if time >= 2**63:
            raise ValueError(f"line {number}: the timestamp must be below 2 ** 63, got {text}")
        while time >= LAST_SECOND:  # it counts milliseconds, microseconds or nanoseconds
            time /= 1000
        return time
    with suppress(ValueError):
        return _iso_date(text)
    # A spreadsheet's 8.81E+08 has lost the order of events, and 01/02/2024 may be in either month.
    raise ValueError(
        f"line {number}: the timestamp must be a whole number in plain digits, or a date such as "
        f"2024-01-31 18:05:00, got {text!r}"
    )
