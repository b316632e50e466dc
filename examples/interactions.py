"""Users' histories, read from a MovieLens ratings file or generated.

A history is a list of events with distinct items, oldest first. Items are numbered from 0 with no gaps.
"""

import codecs
import csv
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

SHORTEST = 3  # an input, an item to train on, and an item to hold out
FORMS = "MovieLens ratings: u.data, ratings.dat, ratings.csv or RecBole's .inter"

# In the order of the forms that have no header, with the names that the others use.
COLUMNS = {
    "user": ("userid", "user"),
    "item": ("movieid", "itemid", "movie", "item"),
    "rating": ("rating",),
    "timestamp": ("timestamp",),
}


class Event(NamedTuple):
    item: int
    time: int  # in seconds


History = list[Event]


def read_movielens(path: Path) -> list[History]:
    """Every rating counts as an interaction. Ratings of the same second keep the file's order."""
    events = defaultdict(list)
    try:
        for user, item, time in _ratings(path):
            events[user].append(Event(item, time))
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Give a file of {FORMS}") from None
    except (UnicodeError, csv.Error):
        raise ValueError(f"{path} is not a text file of {FORMS}. If it is an archive, unpack it") from None
    histories = _tidy(sorted(events[user], key=lambda event: event.time) for user in sorted(events))
    if not histories:
        raise ValueError(f"{path} has no user who rated {SHORTEST} or more items")
    return histories


def generate(users: int = 1000, items: int = 600, genres: int = 20) -> list[History]:
    """Each user likes two genres, and often follows an item with a sequel. The data is the same every time.

    The sequel can be told from the last item, but the genres only by attending to the history. The times
    lie seconds to days apart, and say nothing of the items.
    """
    rng, clock = random.Random(0), random.Random(1)
    shelves = [range(genre, items, genres) for genre in range(genres)]
    popularity = list(accumulate(1 / (rank + 10) for rank in range(items)))
    sequels = [rng.sample(range(items), 2) for _ in range(items)]
    histories = []
    for _ in range(users):
        liked = [*chain(*rng.sample(shelves, 2))]
        history = [rng.choice(liked)]
        for _ in range(5 + int(rng.expovariate(1 / 30))):
            choices = (
                rng.choice(sequels[history[-1]]),
                rng.choice(liked),
                rng.choices(range(items), cum_weights=popularity)[0],
            )
            history += rng.choices(choices, weights=(35, 50, 15))
        times = accumulate(int(10 ** clock.uniform(0, 5)) for _ in history)
        histories.append([*map(Event, history, times)])
    return _tidy(histories)


def _tidy(histories: Iterable[History]) -> list[History]:
    """Drop repeats of an item and users with too few, and renumber the items."""
    kept = []
    for history in histories:
        first_times: dict[int, int] = {}
        for item, time in history:
            first_times.setdefault(item, time)
        if len(first_times) >= SHORTEST:
            kept.append(first_times)
    numbers = {item: number for number, item in enumerate(sorted({*chain(*kept)}))}
    return [[Event(numbers[item], time) for item, time in history.items()] for history in kept]


def _ratings(path: Path) -> Iterator[tuple[int, int, int]]:
    """Yield (user, item, timestamp) for each line."""
    rows = _rows(path)
    number, first = next(rows, (0, []))
    if not first:
        raise ValueError(f"{path} is empty. It should hold {FORMS}")
    if first[0].isdigit():
        width, places = len(COLUMNS), dict(zip(COLUMNS, range(4), strict=True))
        rows = chain([(number, first)], rows)
    else:
        # RecBole writes "user_id:token".
        names = [re.sub(r":.*|[\s_-]", "", name).lower() for name in first]
        width, places = len(names), {}
        for column, spellings in COLUMNS.items():
            found = [place for place, name in enumerate(names) if name in spellings]
            if len(found) != 1:
                raise ValueError(
                    f"{path}, line {number}: the header needs one {spellings[0]} column, "
                    f"but is {first[:8]}. The file should hold {FORMS}"
                )
            places[column] = found[0]
    del places["rating"]
    for number, fields in rows:
        if len(fields) != width:
            raise ValueError(
                f"{path}, line {number}: expected {width} fields with a user, item, rating and timestamp, "
                f"got {len(fields)}. The file should hold {FORMS}"
            )
        for column, place in places.items():
            # A spreadsheet's 8.81E+08 has lost the order of events, so it is refused too.
            if not re.fullmatch(r"\d+(\.0*)?", fields[place]):
                raise ValueError(
                    f"{path}, line {number}: the {column} must be a whole number in plain digits, "
                    f"got {fields[place]!r}"
                )
        user, item, time = (int(fields[place].partition(".")[0]) for place in places.values())
        if time >= 2**63:
            raise ValueError(f"{path}, line {number}: the timestamp must be below 2 ** 63, got {time}")
        yield user, item, time


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each line that has any."""
    with path.open("rb") as raw:
        utf16 = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if utf16 else "utf-8-sig") as file:
        first = next((line for line in file if line.strip()), "")
        file.seek(0)
        delimiter = max("\t,;", key=first.count)
        reader = csv.reader((line.replace("::", delimiter) for line in file), delimiter=delimiter)
        for row in reader:
            fields = [field.strip() for field in row]
            if any(fields):
                yield reader.line_num, fields
