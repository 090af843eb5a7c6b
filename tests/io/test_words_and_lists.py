"""Columns that give a row any number of features, and typed times."""

import datetime
import io
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import cross, entries, index, xxh3
from support import assert_same

import optax_ext as ox
from optax_ext._src.io import shuffling
from optax_ext._src.io.features import cells, ragged
from optax_ext._src.io.formats import dataframe
from optax_ext._src.scoring import words


def rows_of(frame, **features):
    return [found for _, found in entries(ox.io.read(frame, ox.io.Features(**features)))]


def having(name, *texts):
    return {index(name, text): 1 for text in texts}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Free, FREE offer: $5!", "free offer $ 5"),
        ("Straße STRASSE ΟΔΟΣ οδος", "strasse οδοσ"),
        ("Москва—МОСКВА", "москва"),
        ("İzmir IZMIR ızmır", "izmir"),
        ("cafe\u0301 CAFÉ ｃａｆé", "café"),
        ("नमस्ते, दुनिया", "नमस्ते दुनिया"),
        ("مرحبا بالعالم", "مرحبا بالعالم"),
        ("서울 맛집", "서울 맛집"),
        ("東京都のiPhone", "東 京 都 の 東京 京都 都の iphone"),
        ("ดีมาก", "ดี ม า ก ดีม มา าก"),
        ("ok👍️ €", "ok 👍 €"),
        (" …— ", ""),
        (None, ""),
    ],
)
def test_words_in_any_script(text, expected):
    frame = pl.DataFrame({"t": [text, "a"]}, schema={"t": pl.String})
    assert rows_of(frame, text="t") == [having("t", *expected.split()), having("t", "a")]


@given(st.lists(st.text(st.characters(max_codepoint=127)) | st.text(), min_size=1))
def test_a_column_has_the_words_of_its_cells(texts):
    assert cells.words_of(pl.Series(texts)).to_list() == list(map(words.words, texts))


@given(st.text(st.characters(max_codepoint=127)))
def test_ascii_text_has_the_same_words_beside_any_other(text):
    assert words.words(text + " é") == [*words.words(text), "é"]


def test_each_item_of_a_list_is_the_category_that_it_would_be_alone(tmp_path):
    lists = [["x", " y "], [], None, ["z", None, ""]]
    expected = [having("tags", "x", "y"), {}, {}, having("tags", "z")]
    pl.DataFrame({"tags": lists}).write_parquet(tmp_path / "log.parquet")
    mixed = pd.DataFrame({"tags": [np.array(["x", "y"]), (), np.nan, "z"]})
    for source in (tmp_path / "log.parquet", pd.DataFrame({"tags": lists}), mixed):
        assert rows_of(source) == expected
    fixed = pl.DataFrame({"tags": [[7, 7, 9]]}, schema={"tags": pl.Array(pl.Int8, 3)})
    assert rows_of(fixed) == [{index("tags", "7"): 2, index("tags", "9"): 1}]


def test_lists_of_measurements_are_refused():
    for library in (pl, pd):
        frame = library.DataFrame({"label": [1], "embedding": [[0.5, 1.0 if library is pl else 1]]})
        with pytest.raises(ValueError, match=r"'embedding' has lists of fractions.*--category"):
            ox.io.train(frame)


def test_words_and_items_are_crossed_with_each_other_and_with_categories(monkeypatch):
    monkeypatch.setattr(ragged, "MAX_CHUNK_FEATURES", 1)
    frame = pl.DataFrame({"t": ["a b", "c"], "tags": [["x", "y"], []], "site": [None, "s"]})
    found = rows_of(frame, text="t", ignore=["tags", "site"], cross=["t:tags", "t:site", "t:t"])

    def crossed(names, pairs):
        hashes = (map(xxh3, pair, map(xxh3, names)) for pair in pairs)
        return {cross(*each) % 2**20: 1 for each in hashes}

    assert found == [
        having("t", "a", "b")
        | crossed(["t", "tags"], itertools.product("ab", "xy"))
        | crossed("tt", ["aa", "ab", "bb"]),
        having("t", "c") | crossed(["t", "site"], ["cs"]) | crossed("tt", ["cc"]),
    ]
    with pytest.raises(ValueError, match=r"cannot be crossed with a numeric column.*--bucket n"):
        rows_of(frame.with_columns(n=1.5), text="t", numeric="n", cross="t:n")
    long = pl.DataFrame({"t": [" ".join(map(str, range(3000)))]})
    with pytest.raises(ValueError, match=r"row 0 has .* features, above the limit"):
        rows_of(long, text="t", cross="t:t")


def reviews(num_rows=90):
    random = np.random.default_rng(0)
    chosen = [random.choice(list("abcdefg"), random.integers(4), False) for _ in range(num_rows)]
    price = random.normal(50, 9, num_rows)
    labels = [int("a" in each or cost > 55) for each, cost in zip(chosen, price, strict=True)]
    return pl.DataFrame({"label": labels, "t": list(map(" ".join, chosen)), "price": price})


def test_words_beside_numbers_are_learnt_as_columns_of_their_own_would_be():
    frame = reviews()
    flags = {w: pl.when(pl.col("t").str.contains(w)).then(pl.lit("on")) for w in "abcdefg"}
    wide = frame.with_columns(**flags).drop("t")
    expected = ox.io.predict(ox.io.train(wide), wide)
    found = ox.io.predict(ox.io.train(frame, ox.ftrl(0.1), ox.io.Features(text="t")), frame)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_words_survive_blocks_shuffles_and_a_saved_batch(tmp_path, monkeypatch):
    frame, features = reviews(), ox.io.Features(text="t", bits=4)
    shuffled = ox.io.train(frame, None, features, shuffle=True)
    whole = ox.io.train(frame, None, features, batch_size=7)
    monkeypatch.setattr(dataframe, "BLOCK_CELLS", 700)
    monkeypatch.setattr(shuffling, "MAX_ENTRIES", 100)
    assert_same(ox.io.train(frame, None, features, shuffle=True).state, shuffled.state)
    ox.io.train(frame[:40], None, features, batch_size=7, save=tmp_path / "model")
    assert_same(ox.io.resume(tmp_path / "model", frame[40:]).state, whole.state)


def test_inspect_names_a_word():
    model = ox.io.train(reviews(), ox.ftrl(1.0), ox.io.Features(text="t"))
    assert ox.io.inspect(model, reviews(), top=1)["heaviest"][0]["names"] == ["t has a"]


def test_free_text_and_ids_are_pointed_out_unless_they_are_named():
    frame = reviews(40).with_columns(
        note=pl.format("the order {} came late", pl.int_range(40) % 12),
        zh=pl.format("这个东西真的很好{}", pl.int_range(40)),
        uuid=pl.format("ab-cd-ef-{}-aa", pl.int_range(40)),
        row=pl.int_range(40),
        city=pl.lit("Rio de Janeiro"),
    )
    model = ox.io.train(frame)
    assert (model.looks_like_text, model.looks_like_id) == (("note", "zh"), ("uuid", "row"))
    named = ox.io.train(
        frame, None, ox.io.Features(text=["note", "zh"], ignore="uuid", category="row")
    )
    assert (named.looks_like_text, named.looks_like_id) == ((), ())


@pytest.mark.parametrize("zone", [None, "UTC", "America/St_Johns"])
@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_a_time_is_hashed_as_python_writes_it(unit, zone):
    times = [datetime.datetime(2024, 7, 1), None, datetime.datetime(1960, 1, 2, 3, 4, 5, 60_000)]
    column = pl.Series(times, dtype=pl.Datetime(unit)).dt.replace_time_zone(zone)
    frame = pl.DataFrame({"at": column, "clock": column.dt.time()})
    texts = pl.DataFrame({c.name: [None if t is None else str(t) for t in c] for c in frame})
    as_pandas = pd.DataFrame(frame.to_dict(as_series=False))
    assert rows_of(frame) == rows_of(texts) == rows_of(as_pandas)
    assert rows_of(frame.select(pl.concat_list("at"))) == rows_of(texts.select("at"))


def test_infinite_times_and_pandas_own_types_have_their_csv_text():
    ends = pl.DataFrame({"day": [2**31 - 1, 1], "at": [1 - 2**63, None], "label": [0, 1]})
    ends = ends.cast({"day": pl.Date, "at": pl.Datetime("us")})
    texts = ends.with_columns(
        day=pl.Series(["infinity", "1970-01-02"]), at=pl.Series(["-infinity", ""])
    )
    assert_same(ox.io.train(ends).state, ox.io.train(texts).state)
    frame = pd.DataFrame(
        {
            "age": pd.cut([5, 50], [0, 18, 99]),
            "month": pd.period_range("2024-01", "2024-02", freq="M"),
        }
    )
    assert rows_of(frame) == rows_of(pl.read_csv(frame.to_csv(index=False).encode()))
    assert rows_of(pl.DataFrame({"t": [[1.0, 2.5]]}), text="t") == [having("t", "1", "2", "5")]


def test_dates_that_pandas_parsed_are_the_dates_of_the_file(tmp_path):
    text = (
        "label,day,at\n"
        + "1,2024-03-01,2024-03-01 00:00:00\n0,2024-03-02,2024-03-01 07:00:00\n" * 5
    )
    (tmp_path / "log.csv").write_text(text)
    frame = pd.read_csv(io.StringIO(text), parse_dates=["day", "at"])
    model = ox.io.train(tmp_path / "log.csv")
    assert_same(ox.io.train(frame).state, model.state)
    expected = ox.io.predict(model, tmp_path / "log.csv")
    assert ox.io.predict(model, frame[:1]).tolist() == expected[:1].tolist()
