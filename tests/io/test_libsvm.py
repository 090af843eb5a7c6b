import pytest
from reading import entries, small_blocks
from sklearn.datasets import load_svmlight_file

import optax_ext as ox


def read(folder, *contents, **features):
    paths = [folder / f"{number}.libsvm" for number in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content.encode())
    return entries(ox.io.read(paths, ox.io.Features(**features)))


@pytest.mark.parametrize("file", ["heart_scale", "rcv1_1000.libsvm.gz"])
def test_matches_scikit_learn(file, data):
    x, y = load_svmlight_file(str(data / "libsvm" / file), zero_based=True)
    with small_blocks(20_000):
        found = entries(ox.io.read(data / "libsvm" / file, format="libsvm"))
    assert found == entries([ox.SparseRows.from_scipy(x, y)])


@pytest.mark.parametrize("block", [1, 1000])
def test_comments_queries_spacing_and_repeats(block, tmp_path):
    content = "\ufeff# made by hand\r\n+1 qid:3 7:1e-1\t2:.5  7:2 # 9:9\r\n\r\n -1\r\n0.5 1:-3"
    with small_blocks(block):
        assert read(tmp_path, content) == [(1, {7: 2.1, 2: 0.5}), (-1, {}), (0.5, {1: -3})]


def test_the_index_base_is_never_guessed(tmp_path):
    assert read(tmp_path, "1 0:1 5:1\n", "1 5:1\n") == [(1, {0: 1, 5: 1}), (1, {5: 1})]


@pytest.mark.parametrize("index", [2**30 + 5, 2**64 - 1, 7**100])
def test_an_index_of_any_size_is_folded(index, tmp_path):
    assert read(tmp_path, f"1 {index}:2\n", bits=30) == [(1, {index % 2**30: 2})]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        *(
            (f"1 {word}", f"has '{word}', which is not index:value")
            for word in ["3", "3:", ":1", "-3:1", "a:1", "1.5:1", "3:x", "3:1:2"]
        ),
        ("3:1 4:1", "has '3:1' as its label"),
        ("1,2 4:1", "has '1,2' as its label"),
        ("1 3:nan", "has the value nan"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    with pytest.raises(ValueError, match=f"0.libsvm, line 4 {message}"):
        read(tmp_path, f"# a comment\n1 1:1\n\n{line}\n1 2:1\n")


def test_columns_are_refused(tmp_path):
    with pytest.raises(ValueError, match="leave out label"):
        read(tmp_path, "1 1:1\n", label=0)
