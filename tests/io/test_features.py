"""Buckets and crosses, against the documented hash."""

import math

import polars as pl
import pytest
from reading import cross, entries, index, mixed, xxh3

import optax_ext as ox
from optax_ext._src.io.features import ragged


def read(columns, **features):
    return [
        row for _, row in entries(ox.io.read(pl.DataFrame(columns), ox.io.Features(**features)))
    ]


def test_the_mixer_is_splitmix64s():
    assert mixed(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # Its first output from the seed 0.


def test_a_bucket_is_the_sign_and_the_power_of_two_below():
    cells = {
        0.0: "0",
        1: "2^0",
        1.999: "2^0",
        2: "2^1",
        7: "2^2",
        8: "2^3",
        -1: "-2^0",
        0.3: "2^-2",
    }
    cells |= {-1000: "-2^9", 5e-324: "2^-1074", -1.7e308: "-2^1023"}
    expected = [{index("n", text): 1} for text in cells.values()] + [{}, {}]
    assert read({"N": [*map(float, cells), None, math.nan]}, bucket="n") == expected
    assert read({"N": [*map(str, cells), "", "NA"]}, bucket="n") == expected


def test_a_cross_has_the_product_of_its_values_and_needs_all_its_cells(monkeypatch):
    monkeypatch.setattr(ragged, "MAX_CHUNK_FEATURES", 1)
    columns = {"site": ["a", None], "price": [2.5, 3.0], "n": [5, 0]}
    features = {"numeric": "price", "bucket": "n", "ignore": "site"}
    site, price = xxh3("a", xxh3("site")), xxh3("", xxh3("price"))
    four, zero = xxh3("2^2", xxh3("n")), xxh3("0", xxh3("n"))
    expected = [
        {price: 2.5, four: 1, cross(price, price): 6.25, cross(site, price, four): 2.5},
        {price: 3, zero: 1, cross(price, price): 9},
    ]
    expected = [{own % 2**20: value for own, value in row.items()} for row in expected]
    assert read(columns, **features, cross=["price:price", "site:price:n"]) == expected
    assert read(columns, **features, cross=[(2, "Site", 1), (1, 1), "n:price:site"]) == expected


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ({"cross": ("a", "b")}, "two columns or more"),
        ({"cross": "a:c"}, "cross names the column 'c'"),
        ({"cross": "a:label"}, "which is the label"),
        ({"bucket": "a", "numeric": "a"}, "both numeric and bucket"),
        ({"bucket": "a"}, "row 0 has 'x' as column 'a'"),
        ({"bucket": "b"}, "row 1 has the value inf"),
    ],
)
def test_a_mistake_is_named(features, message):
    with pytest.raises(ValueError, match=message):
        read({"label": [1, 0], "a": ["x", "y"], "b": [1.0, math.inf]}, **features)
