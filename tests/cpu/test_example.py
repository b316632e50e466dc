"""The example recommender: its reader, its metrics, and that it learns."""

import math
import re
from datetime import datetime, timezone
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import interactions
import keen_attn as ka
import train_recommender
from interactions import Event

# user, item, rating, timestamp. User 7 has too few items, and user 2 rates two in the same second.
RATINGS = [
    (10, 30, 5, 1000), (2, 50, 3, 900), (10, 200, 1, 999), (7, 99, 4, 5),
    (2, 30, 2, 900), (10, 50, 4, 1001), (2, 4, 5, 80), (10, 30, 2, 2000),
]  # fmt: skip
HISTORIES = [[(0, 80), (2, 900), (1, 900)], [(3, 999), (1, 1000), (2, 1001)]]


def timed(*histories):
    return [[Event(item, 10**place) for place, item in enumerate(history)] for history in histories]


def lines(pattern, header=""):
    return header + "".join(pattern.format(*rating) + "\n" for rating in RATINGS)


CSV = lines("{},{},{}.0,{}", "userId,movieId,rating,timestamp\n")
FORMS = {
    "u.data": lines("{}\t{}\t{}\t{}").encode(),
    "ratings.dat": lines("{}::{}::{}::{}").encode(),
    "ratings.csv": CSV.encode(),
    "ml.inter": lines(
        "{}\t{}\t{}\t{}", "user_id:token\titem_id:token\trating:float\ttimestamp:float\n"
    ).encode(),
    "windows.csv": (CSV + ",,,\n\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.txt": CSV.replace(",", "\t").encode("utf-16"),
    "reordered.csv": lines('{3}.0;"{1}";{2},5; {0}', "Timestamp;Movie ID;Rating;User ID\n").encode(),
    "excel.csv": ("sep=;\n" + CSV.replace(",", ";")).encode(),
    "titled.csv": ("Ratings of 2024\n\n" + CSV).encode(),
    "floats.csv": lines("{}.0,{}.0,{}.0,{}.0").encode(),
    "spaces.data": lines("{} {} {} {}").encode(),
    "trailing.data": lines("{}\t{}\t{}\t{}\t").encode(),
    "latin1.csv": lines('{},{},{},{},"Été, Un"', "userId,movieId,rating,timestamp,title\n").encode("latin-1"),
    "unrated.csv": lines("{0},{1},{3}", "user_id,item_id,unix_timestamp\n").encode(),
    "named.csv": lines("A{},B{},{},{}").encode(),
    "dates.csv": "".join(
        f"{user},{item},{rating},{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%d %H:%M:%S}\n"
        for user, item, rating, time in RATINGS
    ).encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_reads_each_form(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert interactions.read_movielens(tmp_path / name) == HISTORIES


def histories_of(tmp_path, text, encoding="utf-8"):
    (tmp_path / "ratings").write_text(text, encoding)
    return interactions.read_movielens(tmp_path / "ratings")


@pytest.mark.parametrize(
    ("title", "encoding"),
    [('"Up, 7"', "utf-8"), ('"Up\n""7"""', "utf-8"), ("Été", "utf-8"), ("Été", "cp1252")],
    ids=["comma", "lines", "utf-8", "cp1252"],
)
def test_reads_what_first_comes_late(tmp_path, title, encoding):
    start = "title,user,item,time\n" + f"{'Up' * 100},7,99,5\n" * 1100
    assert histories_of(tmp_path, start + lines(title + ",{0},{1},{3}"), encoding) == HISTORIES


@pytest.mark.parametrize(
    ("times", "seconds"),
    [
        *(([x * 10**n for x in (1706659200, 1706659201, 1706659260)], [0, 1, 60]) for n in (0, 3, 6, 9)),
        ([1706659200100, 1706659200200, 1706659201999], [0, 0, 1]),
        ([20240131, 20240201, "20240301.0"], [0, 86400, 30 * 86400]),
        ([202401310000, 202401310059, 202401310100], [0, 3540, 3600]),
        ([20240131000000, 20240131000059, 20240131000100], [0, 59, 60]),
        ([5, 20240131, 1706659200], [5 - 1706659200, 20240131 - 1706659200, 0]),
    ],
    ids=str,
)
def test_times_come_out_in_seconds(tmp_path, times, seconds):
    text = "".join(f"1,{item},5,{times[item]}\n" for item in (2, 1, 0))
    assert histories_of(tmp_path, text) == [[(item, 1706659200 + x) for item, x in enumerate(seconds)]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"PK\x03\x04\xff\xfe\x80", "unpack it"),
        (b"userId,movieId,rating,timestamp\n", "no user who rated 3"),
        (b"userId,movieId,tag,timestamp\n1,2,funny,3\n", "line 1: the header is that of tags"),
        (b"userId,movieId,rating\n1,2,3\n", "line 1: the header needs one timestamp column"),
        (b"user,item,Date,Time\n1,2,20240131,1805\n", "each of ['Date', 'Time'] could be the timestamp"),
        (b"user,item,movie,time\n1,2,3,4\n", "line 1: each of ['item', 'movie'] could be the item"),
        (b'user,item,time,title\n1,2,3,Up\n1,3,4,"Up\n1,4,5,Up\n', "line 3: a field that opens with a quote"),
        (b"1,2,3,45322\n1,3,3,45323\n", "line 1: timestamps such as 45322 may be a spreadsheet's days"),
        (b"1,2,3,20240131\n1,3,3,20240231\n", "line 2: the timestamp must be a date such as 20240131"),
        (b"1,2,3,20240131\n1,3,3,20240201\n1,4,3,0\n", "line 3: the timestamp must be a date such as"),
        (b"user,item,rating,time\n1,2,3,4\n1,3,3,5,9\n", "line 3: expected the header's 4 fields, got 5"),
        (b"user,item,rating,time\n1,2,3,4\n1,,3,5\n", "line 3: the item is missing"),
        (b"1,2,3,4\n#N/A,3,3,5\n", "line 2: the user is missing, got '#N/A'"),
        (b"1,11,1171924865,1\n1,5,1149081935,1\n", "line 1: without a header, the order of columns must be"),
        (b"1,2,3,01/02/2024\n1,3,3,02/02/2024\n", "a date such as 2024-01-31 18:05:00, got '01/02/2024'"),
        (b"1::Toy Story (1995)::Animation\n", "line 1: expected 4 fields"),
        (b"1\t2\t3\t4\n\n1\t3\t3\n", "line 3: expected 4 fields"),
        (b"1,2,3,8.81E+08\n", "line 1: the timestamp must be a whole number in plain digits"),
        (b"1,2,3,9223372036854775808\n", "line 1: the timestamp must be below 2 ** 63"),
    ],
)
def test_names_what_is_wrong_with_a_file(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "ratings").write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        train_recommender.main([str(tmp_path / "ratings")])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--epochs=0", "--dropout=1", "--lr=nan", "--device=gpu"])
def test_names_a_bad_option(capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        train_recommender.main([flag])
    assert flag.split("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_metrics_rank_among_unseen_items():
    def lowest_first(batch):
        return -torch.arange(20.0).expand(len(batch), -1)

    # The held-out items have 0, 2, 9 and 10 unseen items ahead of them.
    histories = timed([0, 1, 2], [0, 19, 3], [0, 1, 11], [0, 1, 12])
    hit_rate, ndcg = train_recommender.evaluate(lowest_first, histories)
    assert hit_rate == 3 / 4
    assert ndcg == pytest.approx((1 + 1 / 2 + 1 / math.log2(11)) / 4)


@pytest.mark.parametrize("score", [0.0, math.nan])
def test_scores_that_say_nothing_earn_nothing(score):
    assert train_recommender.evaluate(lambda batch: torch.full((1, 20), score), timed([5, 6, 0])) == (0, 0)


def recommender(*flags):
    torch.manual_seed(0)
    return train_recommender.Recommender(10, train_recommender.make_parser().parse_args(flags)).eval()


@pytest.mark.parametrize("flags", [[], ["--no-bias"]], ids=str)
def test_a_token_sees_only_its_own_past(flags):
    model = recommender(*flags)
    scores = model(timed([4, 5], [1, 2, 3]))
    torch.testing.assert_close(scores[2:4], model(timed([1, 2, 7]))[:2])
    torch.testing.assert_close(scores[[1, 4]], model(timed([4, 5], [1, 2, 3]), last_only=True))
    assert not torch.allclose(scores[4], model(timed([9, 2, 3]))[2], atol=1e-4)


def test_only_the_bias_reads_times():
    slow, fast = timed([1, 2, 3]), [[Event(item, 0) for item in (1, 2, 3)]]
    assert torch.equal(recommender("--no-bias")(slow), recommender("--no-bias")(fast))
    assert not torch.allclose(recommender()(slow), recommender()(fast), atol=1e-4)


def test_the_bias_and_its_gradients_follow_the_papers_formula():
    """With `q = k = 0` and the identity for values, the output is the SiLU of the bias."""
    stamps = [[10**9, 10**9, 10**9 + 1, 10**9 + 3, 10**9 + 5000, 2**62], [7, 70, 700]]
    histories = [[Event(0, time) for time in times] for times in stamps]
    bias, v = train_recommender.RelativeBias(8), torch.cat([torch.eye(6), torch.eye(3, 6)])[:, None]
    score_mod, offsets = bias(train_recommender.times_of(histories)), torch.tensor([0, 6, 9])
    got = ka.hstu_attention(v * 0, v * 0, v, offsets, scaling_seqlen=1, causal=True, score_mod=score_mod)
    wanted = torch.zeros(9, 1, 6)
    for first, t in zip((0, 6), stamps, strict=True):
        for i, j in torch.tril_indices(len(t), len(t)).T.tolist():
            bucket = min(int(math.log(max(abs(t[min(i + 1, len(t) - 1)] - t[j]), 1)) / 0.301), 128)
            wanted[first + i, 0, j] = F.silu(bias.by_position[j - i + 7] + bias.by_time[bucket])
    dout, tables = torch.randn(9, 1, 6), list(bias.parameters())
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, tables, dout)) for x in (got, wanted)))


def test_training_beats_popularity(capsys, monkeypatch):
    monkeypatch.setattr(interactions, "generate", partial(interactions.generate, users=300, items=200))
    train_recommender.main(["--device=cpu", "--epochs=6", "--layers=1", "--batch-size=16", "--max-length=30"])
    output = capsys.readouterr().out
    popular, model = map(float, re.findall(r"HR@10 (\S+)", output))
    assert model > 2 * popular > 0
    assert "tokens a second" in output
