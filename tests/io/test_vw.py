"""Vowpal Wabbit's format, against a plain parser with the documented hash."""

import collections
import gzip
import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reading import cross, entries, small_blocks, xxh3

import optax_ext as ox
from optax_ext._src.io import limits
from optax_ext._src.io.features import ragged


def hashed(namespace, name):
    own = int(name) % 2**30 if name.isascii() and name.isdigit() else xxh3(name)
    return (own + (xxh3(namespace, 1) if namespace else 0)) % 2**64


def plainly(line, ignore=(), crosses=()):
    """`(label, {index: value})`."""
    head, *sections = line.replace("\t", " ").split("|")
    spaces = collections.defaultdict(list)
    for section in sections:
        opening, *words = section.split(" ")
        namespace, _, scale = opening.partition(":")
        nameless = itertools.count()
        for name, _, value in (word.partition(":") for word in words if word):
            own = hashed(namespace, name or str(next(nameless)))
            spaces[namespace].append((own, float(value or 1) * float(scale or 1)))
    found = [pair for name in spaces if name not in ignore for pair in spaces[name]]
    for names in crosses:
        choices = (
            itertools.combinations_with_replacement(spaces[name], times)
            for name, times in collections.Counter(names).items()
        )
        for choice in itertools.product(*choices):
            hashes, values = zip(*itertools.chain(*choice), strict=True)
            found.append((cross(*hashes), math.prod(values)))
    totals = collections.defaultdict(float)
    for own, value in found:
        totals[own % 2**20] += value
    return float(head.split()[0]), pytest.approx(dict(totals))


@pytest.fixture
def read(tmp_path):
    def read(content, **features):
        (tmp_path / "log.vw").write_bytes(content.encode())
        return list(ox.io.read(tmp_path / "log.vw", ox.io.Features(**features)))

    return read


def test_every_public_file_is_read_as_a_plain_parser_reads_it(data):
    paths = sorted((data / "vw").iterdir())
    assert len(paths) == 9
    for path in paths:
        content = path.read_bytes()
        lines = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
        expected = [plainly(line) for line in lines.splitlines()[:150] if line.strip()]
        with small_blocks(50_000):
            chunks = list(ox.io.read(path, format="vw"))
        assert entries(chunks[:8])[: len(expected)] == expected


# What Vowpal Wabbit 9.11 makes of each.
@pytest.mark.parametrize(
    ("head", "weight", "base", "tag"),
    [
        ("1 ", 1, 0, ""),
        ("1 2 ", 2, 0, ""),
        ("1 2 0.5 'a ", 2, 0.5, "a"),
        ("1 2 3", 2, 0, "3"),
        ("1 'a", 1, 0, "a"),
        (" +1  0  B/038e", 0, 0, "B/038e"),
        ("1.0 ''a\"b  ", 1, 0, "'a\"b"),
    ],
)
def test_weights_bases_and_tags(head, weight, base, tag, read, tmp_path):
    (rows,) = read(f"{head}|f x\n0 3 -1 |f y\n")
    assert (rows.y[0], rows.weights[0], rows.base_margins[0]) == (1, weight, base)
    learner = ox.linear_learner(ox.sgd(1.0), loss="squared")
    model = ox.io.Model(learner, learner.init(), ox.io.Features())
    ox.io.predict(model, tmp_path / "log.vw", output=tmp_path / "out", tags=True)
    assert (tmp_path / "out").read_text() == f"{base:.1f}\t{tag}\n-1.0\t\n"


def test_a_base_margin_is_an_offset_in_training(read, tmp_path):
    read("3 1 2.5 | a\n")
    options = {"loss": "squared", "intercept": False, "normalize": False}
    trained = ox.io.train(tmp_path / "log.vw", ox.sgd(1.0), **options)
    assert trained.loss == 0.5**2 / 2
    assert ox.io.predict(trained, tmp_path / "log.vw").tolist() == [3]


def test_numbers_in_the_default_namespace_are_libsvm_indices(read):
    assert entries(read(f"1 | 5:2 007 {2**70 + 9}:3\n")) == [(1, {5: 2, 7: 1, 9: 3})]
    assert entries(read("| 5\n'tag | 6\n")) == [(None, {5: 1}), (None, {6: 1})]


NAMES = st.sampled_from(["a", "b", "é", "5", "05", "+5", "x=1", "'", "#", "9" * 25])
NUMBERS = st.sampled_from([":2", ":-.5", ":1e-2", ":0"])
WORDS = NAMES | NUMBERS | st.tuples(NAMES, NUMBERS).map("".join)
SECTIONS = st.tuples(
    st.sampled_from(["|", "|u", "|u", "|i", "|item", "|u:3", "|:2"]),
    st.lists(st.tuples(st.sampled_from([" ", "  ", "\t"]), WORDS).map("".join), max_size=4),
    st.sampled_from(["", " ", "   "]),
).map(lambda parts: parts[0] + "".join(parts[1]) + parts[2])
LINES = st.lists(SECTIONS, min_size=1, max_size=4).map(lambda own: "1 " + "".join(own))


@pytest.mark.filterwarnings("ignore:The first")
@pytest.mark.parametrize(
    ("ignore", "crosses"),
    [((), ()), (["i", ""], [("u", "i")]), ((), [("u", "u"), ("u", "", "u"), ("i", "item")])],
)
def test_any_lines_in_any_blocks(ignore, crosses, read, monkeypatch):
    monkeypatch.setattr(ragged, "MAX_CHUNK_FEATURES", 6)

    @given(st.lists(LINES, min_size=1, max_size=6), st.sampled_from([1, 30, 10**6]))
    def check(lines, block):
        with small_blocks(block):
            found = read("\ufeff" + "\r\n\r\n".join(lines), ignore=ignore, cross=crosses)
        assert entries(found) == [plainly(line, ignore, crosses) for line in lines]

    check()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 a:2", r"has no \|"),
        ("1 name |f a", "has 'name' as its weight"),
        ("1 1 nan |f a", "has no base margin"),
        ("1 1 inf |f a", "has the base margin inf"),
        ("1 -2 |f a", "has the weight -2"),
        ("1 2 3 4 |f a", "has more than a label"),
        ("7\t1 |f a", "has a tab"),
        ("1:0.5 |f a", "has '1:0.5' as its label"),
        ("1,2 |f a", "has '1,2' as its label"),
        ("1 |f a:nan", "has the value nan"),
        ("1 |f:1e300 a:1e300", "has the value inf"),
        *((f"1 |f {word}", f"has '{word}'.*name=text") for word in ["a:1,5", "a:1:2", "a:-1x"]),
        ("1 |f:x a", r"has '\|f:x'"),
    ],
)
def test_a_bad_line_is_named(line, message, read):
    with pytest.raises(ValueError, match=f"log.vw, line 3 {message}"):
        read(f"1 |f a\n\n{line}\n1 |f b\n")


def test_a_cross_that_is_too_large_is_refused_before_it_is_built(read):
    words = " ".join(map(str, range(50_000)))
    with pytest.raises(ValueError, match=f"line 2 has 2500100000 .* {limits.MAX_ROW_FEATURES:,}"):
        read(f"1 |a 1 |b 1\n1 |a {words} |b {words}\n", cross="a:b")


def test_a_namespace_that_is_not_there_is_pointed_out(read):
    with pytest.warns(UserWarning, match="no namespace 'i', 'u'. They have 'item', 'user'"):
        read("1 |user a |item b\n", cross="u:i")
    with pytest.raises(ValueError, match="leave out numeric"):
        read("1 |user a\n", numeric="user")


def test_a_cross_learns_what_no_single_feature_tells(read, tmp_path):
    pairs = np.random.default_rng(0).integers(2, size=(400, 2))
    read("".join(f"{a ^ b} |u {a} |i {b}\n" for a, b in pairs))
    path = tmp_path / "log.vw"
    assert ox.io.train(path, ox.ftrl(1.0)).auc < 0.6
    trained = ox.io.train(path, ox.ftrl(1.0), ox.io.Features(cross="u:i"))
    assert trained.auc > 0.99
    names = {own["names"][0] for own in ox.io.inspect(trained, path, top=4)["heaviest"]}
    assert names == {f"i^{b} * u^{a}" for a in (0, 1) for b in (0, 1)}
