"""The light scorer gives what `predict` does."""

import datetime
import decimal
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import safetensors
from hypothesis import given
from hypothesis import strategies as st
from reading import COLUMNS, clicks, index
from support import RULES, rule, slow

import optax_ext as ox
from optax_ext._src.io.features import cells, numbers
from optax_ext._src.scoring import spelling

FIXTURES = Path(__file__).parent / "fixtures"
ZONE = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
CELLS = {
    "Site ": ["a", " a", "Zu\u0308rich", "260.0", "1e+05", "TRUE", "NaN", "NA", "", None],
    "hour": [0, 7, -1, 2**62, None],
    "size": [1.5, 2.0, 1e20, 1.5e-7, -0.0, float("nan")],
    "flag": [True, False, None],
    "cost": [decimal.Decimal("1.50"), decimal.Decimal("2.00"), None],
    "day": [datetime.datetime(2024, 3, 1), datetime.datetime(2024, 3, 2), None],
    "at": [datetime.datetime(2024, 3, 1, 0, 0, 0, 1000 * ms, ZONE) for ms in (0, 5)],
    "tags": [[], ["x"], ["x", "y", "x"], [None, " z"], None],
    "note": ["Free OFFER $5", "not for me", "東京 Straße 👍", "", None],
    "price": [1.7e9, 1.7e9 + 0.5, 1.7e9 + 7, None],
    "rate": ["1.5", " 2 ", "N/A", "1,25", "1,234.5", "true", None],
    "count": [0, 1, 3, 4, -0.3, 1e6, None],
    "hidden": ["p", "q"],
}
FEATURES = {
    "numeric": ["price", "rate"],
    "bucket": "count",
    "text": "note",
    "category": ["size", "cost"],
    "ignore": "hidden",
    "cross": ["site:hour", "price:rate", "price:hidden", "count:note", "tags:tags", "tags:note"],
}


def scorer_of(model, tmp_path):
    ox.io.export(model, tmp_path / "export")
    return ox.scoring.Scorer(tmp_path / "export")


def assert_agrees(model, source, rows, tmp_path, **options):
    scorer = scorer_of(model, tmp_path)
    for margins in (False, True):
        expected = ox.io.predict(model, source, margins=margins)
        assert len(set(expected.tolist())) > 1
        found = scorer.predict(rows, margins=margins, **options)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6 * np.abs(expected).max())
    assert options or scorer.predict(rows[0], margins=True) == found[0]


@pytest.mark.parametrize(
    ("seed", "bits", "options"),
    [
        (0, 20, {}),
        (1, 5, {}),  # Categories meet numeric columns in the table.
        (2, 20, {"loss": "squared"}),
        slow(3, 20, {"loss": "poisson"}),
        slow(4, 8, {"loss": "hinge", "intercept": False}),
        slow(5, 20, {"batch_size": 7}),
        *(slow(6, 12, {"optimizer": rule(name)}) for name in RULES),
    ],
)
def test_every_kind_of_cell(seed, bits, options, tmp_path):
    random = np.random.default_rng(seed)
    rows = [
        {name: cells[random.integers(len(cells))] for name, cells in CELLS.items()}
        for _ in range(300)
    ]
    frame = pd.DataFrame(rows, dtype=object).astype({"day": "datetime64[us]"})
    frame["label"] = random.integers(2, size=300) * (
        1000 if options.get("loss") == "squared" else 1
    )
    model = ox.io.train(frame[:200], features=ox.io.Features(**FEATURES, bits=bits), **options)
    assert_agrees(model, frame, rows, tmp_path)
    assert_agrees(model, frame, frame.convert_dtypes().to_dict("records"), tmp_path)


SPELLINGS = st.lists(
    st.sampled_from([*"019.,-+eE a$%\xa0\x1c'", "00", "234", "NaN", "True", "u\u0308", "na"]),
    max_size=6,
).map("".join)


@given(st.lists(SPELLINGS | st.text(max_size=3), min_size=1))
def test_one_cell_is_spelt_as_in_a_column(texts):
    column = cells.categories(pl.DataFrame({"x": texts})).to_series()
    assert list(map(spelling.category_text, texts)) == column.to_list()
    for text, number, is_text in zip(texts, *numbers.parse(pl.Series(texts)), strict=True):
        if not is_text:
            np.testing.assert_equal(spelling.number(text), number)


@given(st.floats(), st.floats(width=32))
def test_one_float_is_spelt_as_in_a_column(double, single):
    frame = pl.DataFrame({"a": [double], "b": np.float32([single])})
    texts = (spelling.category_text(str(number)) for number in (double, np.float32(single)))
    assert tuple(texts) == cells.categories(frame).row(0)


@pytest.mark.parametrize("normalize", [True, slow(False)])
def test_libsvm_and_vowpal_wabbit(normalize, tmp_path):
    random = np.random.default_rng(0)
    rows = [{int(at): random.normal() * 3 for at in random.integers(30, size=4)} for _ in range(99)]
    rows[0] = {10**25 + 3: 1.0}

    def save(name, lines):
        (tmp_path / name).write_text("".join(f"{at % 2} {line}\n" for at, line in enumerate(lines)))
        return tmp_path / name

    pairs = [" ".join(f"{at}:{value}" for at, value in row.items()) for row in rows]
    path = save("log.libsvm", pairs)
    assert_agrees(ox.io.train(path, ox.ftrl(0.05), normalize=normalize), path, rows, tmp_path)

    path = save(
        "log.vw", (f"1 0.5 |u {p} city:c{at % 3} | a é |i i{at % 4}" for at, p in enumerate(pairs))
    )
    rows = [
        {"u": row | {"city": f"c{at % 3}"}, "": ["a", "é"], "i": [f"i{at % 4}"]}
        for at, row in enumerate(rows)
    ]
    features = ox.io.Features(ignore="i", cross=["u:i", "u:u"])
    model = ox.io.train(path, ox.ftrl(0.01), features, normalize=normalize)
    assert_agrees(model, path, rows, tmp_path, base_margins=0.5)
    for namespace in ({"c": "New York"}, {"c": "12ab"}, {"c": "nan"}, [None], "a"):
        with pytest.raises(ValueError, match="The row has"):
            scorer_of(model, tmp_path).predict({"u": namespace})


@pytest.mark.parametrize("name", ["version_1", "version_1_raw", "version_2"])
def test_models_of_earlier_formats(name, tmp_path):
    log = FIXTURES / "version_1.csv"
    rows = pl.read_csv(log, infer_schema=False).to_dicts()
    assert_agrees(FIXTURES / f"{name}.model", log, rows, tmp_path)


def test_a_released_export_scores_as_it_did():
    """The fixture is never written again. It is the export of the model in format 3."""
    expected = json.loads((FIXTURES / "version_3.json").read_text())["predictions"]
    rows = pl.read_csv(FIXTURES / "version_3.csv", infer_schema=False).to_dicts()
    found = ox.scoring.Scorer(FIXTURES / "version_1.export").predict(rows)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_without_a_header_keys_are_positions(tmp_path):
    log = clicks()
    log.write_csv(tmp_path / "log.csv", include_header=False)
    features = ox.io.Features(label=1, ignore=0, weight=6, cross="2:3")
    model = ox.io.train(tmp_path / "log.csv", None, features, header=False)
    assert_agrees(
        model, tmp_path / "log.csv", [dict(enumerate(row)) for row in log.rows()], tmp_path
    )


@pytest.fixture(scope="module")
def trained():
    return ox.io.train(clicks(), ox.ftrl(0.5, l1=1.0), ox.io.Features(**COLUMNS))


ROW = {"site": "s1", "hour": 3, "price": 0.5, "count": 2}


def test_the_file_is_as_documented(trained, tmp_path):
    assert (
        ox.io.export(trained, tmp_path / "export")
        == trained.nonzero
        < ox.io.inspect(trained)["seen"]
    )
    with safetensors.safe_open(tmp_path / "export", "numpy") as file:
        settings = json.loads(file.metadata()["optax-ext-export"])
        weights = dict(zip(file.get_tensor("indices"), file.get_tensor("weights"), strict=True))
    (price,) = (column for column in settings["columns"] if column["role"] == "numeric")
    z_score = (0.5 - price["mean"]) / price["deviation"]
    margin = weights[index("site", "s0", 12)] + z_score * weights.get(index("price", "", 12), 0)
    row = pl.DataFrame([{"site": "s0", "hour": None, "price": 0.5, "count": None}])
    assert ox.io.predict(trained, row, margins=True) == pytest.approx(
        margin + settings["intercept"]
    )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"sight": "s1", "hour": 3, "price": 1, "count": 2}, r"lacks columns .*\['site'\]"),
        (ROW | {"SITE": "s2"}, "both 'site' and 'SITE'"),
        (ROW | {"price": "cheap"}, "'cheap' under 'price', but it is not a number"),
        (ROW | {"price": "1,234"}, "'1,234' under 'price'"),
        (ROW | {"price": 10**400}, "under 'price'"),
        (ROW | {"count": float("inf")}, "not finite"),
        (ROW | {"site": {"a": 1}}, "under 'site', but it is not text"),
        ([ROW, "s1"], "Row 1 of the batch: A row is a dict"),
    ],
)
def test_a_bad_row_is_explained(row, message, trained, tmp_path):
    with pytest.raises(ValueError, match=message):
        scorer_of(trained, tmp_path).predict(row)


def test_an_export_and_a_model_are_never_taken_for_each_other(trained, tmp_path):
    model, export, data = (tmp_path / name for name in ("model", "export", "data"))
    ox.io.save(trained, model)
    data.write_text("label\n1\n")
    for _ in range(2):
        ox.io.export(model, export)
    for call, message in [
        (lambda: ox.io.export(model, model), "is a saved model, and an export replaces only"),
        (lambda: ox.io.export(model, data), "looks like data"),
        (lambda: ox.io.save(trained, export), "a model replaces only a model"),
        (lambda: ox.io.load(export), "is an export"),
        (lambda: ox.scoring.Scorer(model), "is not an export: `optax-ext export"),
        (lambda: ox.scoring.Scorer(data), "is damaged or not an export"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    export.write_bytes(export.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(ValueError, match="checksum"):
        ox.scoring.Scorer(export)


def test_the_scorer_imports_neither_jax_nor_polars(trained, tmp_path):
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["jax", "jaxlib", "optax", "polars", "scipy"]))
from optax_ext.scoring import Scorer
print(Scorer(sys.argv[1]).predict({ROW}))
"""
    expected = scorer_of(trained, tmp_path).predict(ROW)
    assert (
        float(subprocess.check_output([sys.executable, "-c", script, tmp_path / "export"]))
        == expected
    )
