"""Users' histories, read from a MovieLens ratings file or generated.

A history is a list of events with distinct items, oldest first. Items are numbered from 0 with no gaps.
"""

import random
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

SHORTEST = 3  # an input, an item to train on, and an item to hold out
FORMS = "MovieLens ratings: u.data, ratings.dat, ratings.csv or RecBole's .inter"


class Event(NamedTuple):
    item: int
    time: int  # in seconds


History = list[Event]


def read_movielens(path: Path) -> list[History]:
    """Every rating counts as an interaction. Ratings of the same time keep the file's order."""
    import ratings_file  # generated data needs none of its libraries

    events = defaultdict(list)
    try:
        for user, item, time in ratings_file.read(path):
            events[user].append((time, item))
    except ValueError as error:
        raise ValueError(f"cannot read {path}: {error}. Give a file of {FORMS}") from None
    items = _in_order({item for _, item in chain(*events.values())})
    numbers = {item: number for number, item in enumerate(items)}
    histories = _tidy(
        [Event(numbers[item], int(time)) for time, item in sorted(events[user], key=lambda event: event[0])]
        for user in _in_order(events)
    )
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


def _in_order(ids: Iterable[str]) -> list[str]:
    """Numbers come out ascending."""
    return sorted(ids, key=lambda text: (len(text), text))
