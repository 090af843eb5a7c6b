"""The same records give the same model, however they come."""

import datetime
import gzip
import io
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from reading import COLUMNS, clicks, entries, small_blocks
from support import assert_same

import optax_ext as ox
from optax_ext._src.io.formats import dataframe

LOG, FEATURES = clicks(), ox.io.Features(**COLUMNS)


def state_of(source, features=FEATURES, **options):
    return ox.io.train(source, ox.ftrl(0.5, l1=0.1), features, **options).state


def test_csv_tsv_parquet_frames_and_standard_input(tmp_path, monkeypatch):
    monkeypatch.setattr(dataframe, "BLOCK_CELLS", 300)
    expected, turned = state_of(LOG), LOG.select(reversed(LOG.columns))
    as_pandas = pd.read_csv(io.StringIO(LOG.write_csv()))
    as_pandas.to_csv(tmp_path / "pandas.csv", index=False)
    (tmp_path / "log.tsv.gz").write_bytes(gzip.compress(turned.write_csv(separator="\t").encode()))
    turned.with_columns(__index_level_0__="id").write_parquet(tmp_path / "[a]*.parquet")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LOG.write_csv().encode())))
    with small_blocks(1000):
        for source in [*tmp_path.iterdir(), turned, as_pandas, as_pandas.convert_dtypes()]:
            assert_same(state_of(source), expected)
        assert_same(state_of("-", format="csv"), expected)


def test_without_a_header_parquet_goes_by_position(tmp_path):
    LOG.write_parquet(tmp_path / "log.parquet")
    LOG.write_csv(tmp_path / "log.csv", include_header=False)
    states = (state_of(path, ox.io.Features(label=1), header=False) for path in tmp_path.iterdir())
    assert_same(*states)


def test_every_kind_of_pandas_column_is_hashed_as_its_text():
    columns = {
        "mixed": (pd.Series([1.0, "a", np.nan], dtype=object), ["1", "a", None]),
        "category": (pd.Categorical([7, None, 9]), ["7", None, "9"]),
        "rounded": (pd.Categorical(np.float32([0.1, 2, np.nan])), ["0.1", "2", None]),
        "sparse": (pd.arrays.SparseArray([np.nan, 1.5, 0]), [None, "1.5", "0"]),
        "large": (pd.array([2**62 + 1, None, 0]), [str(2**62 + 1), None, "0"]),
        "flag": (pd.array([True, None, False]), ["true", None, "false"]),
        "single": (pd.array([0.1, None, 2], dtype="Float32"), ["0.1", None, "2"]),
        "day": ([datetime.date(2013, 1, 31), None, None], ["2013-01-31", None, None]),
        "empty": ([None] * 3, [""] * 3),
        3: (["x", "y", pd.NA], ["x", "y", None]),
    }
    frame = pd.DataFrame({name: own for name, (own, _) in columns.items()}).set_axis([5, 5, 1])
    texts = pl.DataFrame({str(name): own for name, (_, own) in columns.items()})
    assert entries(ox.io.read(frame)) == entries(ox.io.read(texts))
    frame["at"] = pd.Timedelta(hours=7)
    with pytest.raises(TypeError, match="'at' has dtype"):
        list(ox.io.read(frame))
    assert entries(ox.io.read(frame, ox.io.Features(ignore="at"))) == entries(ox.io.read(texts))


def test_a_bad_parquet_file_is_explained(tmp_path):
    path = tmp_path / "log.parquet"
    month = pl.Series([600]).ext.to(pl.Extension("pandas.period", pl.Int64))
    for frame, message in [
        (pl.DataFrame({"label": [1, None]}), "log.parquet, row 2 has no label"),
        (pl.DataFrame({"label": [1], "tags": [{"a": 1}]}), "log.parquet, column 'tags' has dtype"),
        (pl.DataFrame({"label": [1], "month": month}), "column 'month' has dtype"),
        (pl.DataFrame(schema={"label": int}), "no rows in .*log.parquet"),
    ]:
        frame.write_parquet(path)
        with pytest.raises(ValueError, match=message):
            state_of(path, None)
    LOG.write_parquet(path)
    whole = path.read_bytes()
    for content in (whole[:-20], b"", b"label\n1\n", whole[:4] + bytes(2000) + whole[2004:]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"log\.parquet is cut short, damaged or not Parquet"):
            state_of(path)
    with pytest.raises(ValueError, match="standard input must be a plain file"):
        state_of("-", format="parquet")


def test_criteo_with_a_header_and_without(data):
    names = [f"I{at}" for at in range(1, 14)]
    features = ox.io.Features(ignore="Id", bucket=names, bits=24)
    with_header = ox.io.train(data / "clicks" / "criteo_train_tiny.csv", ox.ftrl(0.1), features)
    table = pl.read_csv(
        data / "clicks" / "criteo_train_10k.tsv.gz",
        has_header=False,
        separator="\t",
        infer_schema=False,
    )
    without = ox.io.train(
        table[:1999], ox.ftrl(0.1), ox.io.Features(label=0, bucket=range(1, 14), bits=24)
    )
    assert with_header.loss == pytest.approx(without.loss, abs=2e-4)  # Collisions differ.
