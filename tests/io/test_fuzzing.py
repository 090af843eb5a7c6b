"""Any bytes are read alike in any blocks, or refused with the file's name."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reading import entries, small_blocks

import optax_ext as ox
from optax_ext._src.io import limits
from optax_ext._src.io.byte_scan import BytePositions
from optax_ext._src.io.features import cells

STARTS = {"csv": "label,a\n1,x\n", "tsv": "label\ta\n1\tx\n", "libsvm": "1 1:1\n", "vw": "1 | a\n"}
PIECES = [
    *"1 0,\t:|\"'#.-e\n\r\0é",
    "\n1,",
    "\n1\t",
    "\n1 ",
    "\n1 |",
    " 2:3",
    "qid:",
    "nan",
    "\ufeff",
]
NOISE = st.lists(st.sampled_from([*(piece.encode() for piece in PIECES), b"\xff"]), max_size=12)


@pytest.mark.slow
@pytest.mark.parametrize("format", STARTS)
def test_noise_is_read_or_refused_by_line(format, tmp_path):
    path = tmp_path / f"log.{format}"

    def outcome():
        try:
            return entries(ox.io.read(path, separator="," if format == "csv" else None))
        except ValueError as error:
            return str(error)

    @settings(max_examples=150)
    @given(NOISE)
    def check(noise):
        path.write_bytes(STARTS[format].encode() + b"".join(noise))
        whole = outcome()
        with small_blocks(1):
            cut = outcome()
        if isinstance(whole, str):
            assert whole.startswith(f"{path}, line")
            assert format == "vw" or cut.startswith(f"{path}, line")  # A block may lack labels.
        else:
            assert whole == cut

    check()


def test_any_libsvm_lines_equal_a_plain_parse(tmp_path):
    pairs = st.lists(st.tuples(st.integers(0, 2**80), st.floats(-1e6, 1e6)), max_size=5)

    @given(st.lists(pairs, min_size=1, max_size=5), st.sampled_from([" ", "\t", "  "]))
    def check(rows, space):
        lines = (space.join(["1", *(f"{at}:{value!r}" for at, value in row)]) for row in rows)
        (tmp_path / "log.svm").write_text("\n".join(lines))
        found = entries(ox.io.read(tmp_path / "log.svm", ox.io.Features(bits=3)))
        for (_, parsed), row in zip(found, rows, strict=True):
            sums = {at % 8: sum(v for other, v in row if other % 8 == at % 8) for at, _ in row}
            assert parsed == pytest.approx(sums, abs=1e-6)

    check()


def test_text_that_passes_for_clean_needs_no_cleaning():
    pieces = [*"01-+.eE \v\xa0a", "NaN", "nan", "True", "FALSE", "-0", "1e-07", "1e+05", ".00"]
    cell = st.lists(st.sampled_from(pieces), min_size=1, max_size=3).map("".join)

    @settings(max_examples=400)
    @given(cell, st.sampled_from(["{},x\n", "x,{}\n", "-1,{},n\n"]))
    def check(text, line):
        if cells.are_clean(line.format(text).encode(), ","):
            assert cells.categories(pl.DataFrame({"x": [text]})).item() == text

    check()
    assert cells.are_clean(b"1,-1,2013-01-31,0.05,New York,ae-b\n", ",")


def test_a_cell_is_cleaned_alike_whatever_its_neighbours():
    pieces = [*"01-.e \n\t\0a", "nan", "TRUE", "-0", "1e+05", ".00"]
    cell = st.lists(st.sampled_from(pieces), max_size=3).map("".join)

    @settings(max_examples=200)
    @given(cell, st.integers(0, 2))
    def check(text, at):
        column = pl.Series("x", ["a", "b", "c"]).scatter(at, text)
        assert cells.categories(column.to_frame())["x"].equals(cells._normalize(column))

    check()


@pytest.mark.parametrize("size", [0, 1, 63, 64, 65, 2**18, 2**18 + 77])
def test_marks_count_as_booleans_do(size):
    data = np.random.default_rng(size).integers(4, size=size, dtype=np.uint8)
    marks, expected = BytePositions(data.tobytes(), 1), data == 1
    np.testing.assert_array_equal(marks.positions(), np.flatnonzero(expected))
    np.testing.assert_array_equal(marks.count_before(np.arange(size + 1)), [0, *expected.cumsum()])
    assert marks.count() == expected.sum()


@pytest.mark.parametrize(
    ("name", "start", "unit", "times", "message"),
    [
        ("log.svm", "1 1:1\n1", " 1:1", limits.MAX_ROW_FEATURES + 1, "line 2 has 2097153 features"),
        ("log.vw", "1 |\n1 |", " a", limits.MAX_ROW_FEATURES + 1, "line 2 has 2097153 features"),
        ("log.csv", "label", ",", limits.MAX_COLUMNS, "131,073 columns"),
        (
            "log.csv",
            "label\n",
            "a",
            limits.MAX_LINE_CHARACTERS + 1,
            "line 2 is longer than the limit",
        ),
    ],
)
def test_input_past_a_limit_is_refused(name, start, unit, times, message, tmp_path):
    (tmp_path / name).write_text(start + unit * times + "\n")
    with pytest.raises(ValueError, match=message):
        list(ox.io.read(tmp_path / name))


def test_of_two_faults_in_different_blocks_the_first_is_named(tmp_path):
    (tmp_path / "log.csv").write_bytes(b"label,x\nspam,a\n1,\0\n")
    with small_blocks(1), pytest.raises(ValueError, match="line 2 has 'spam'"):
        list(ox.io.read(tmp_path / "log.csv"))
