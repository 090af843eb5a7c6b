"""The order of the rows, the best pass, and what a constant would do."""

import shutil
import tempfile
from unittest import mock

import numpy as np
import polars as pl
import pytest
from reading import COLUMNS, clicks, small_blocks
from scipy.stats import chisquare
from sklearn.metrics import hinge_loss, log_loss
from support import assert_close, assert_same, slow_except

import optax_ext as ox
from optax_ext._src.io import shuffling, text
from optax_ext._src.io.chunks import Chunk, SourceLocations

LOG, NEW, FEATURES = clicks(), clicks(80, seed=1), ox.io.Features(**COLUMNS)


def order(size, seed=0, epoch=0, chunk_rows=50):
    rows = ox.SparseRows.from_indices(np.arange(size)[:, None], np.arange(size))
    chunk = Chunk(rows, SourceLocations.of("row", np.arange(size)))
    parts = (chunk.cut(slice(at, at + chunk_rows)) for at in range(0, size, chunk_rows))
    found = list(shuffling.shuffle(parts, seed, epoch))
    for one in found:
        assert (
            list(one.rows.y)
            == list(one.rows._indices)
            == list(one.locations.numbers)
            == list(one.positions)
        )
    return np.concatenate([one.positions for one in found]), max(len(one.rows) for one in found)


def test_a_shuffle_is_the_same_permutation_in_any_memory(monkeypatch):
    expected, _ = order(5000)
    assert sorted(expected) == list(range(5000))
    monkeypatch.setattr(shuffling, "MAX_ENTRIES", 100)
    found, largest = order(5000, chunk_rows=7)
    assert_same(found, expected)
    assert largest < 50
    assert abs(np.corrcoef(found, np.arange(5000))[0, 1]) < 0.05


def test_every_order_is_as_likely_over_seeds_and_passes():
    orders = [order(4, seed, epoch)[0] for seed in range(40) for epoch in range(30)]
    counts = np.unique(orders, axis=0, return_counts=True)[1]
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("batch_size", slow_except([1, 7], 7))
def test_shuffling_is_training_on_the_permuted_rows_with_predictions_in_the_files_order(
    batch_size, tmp_path, monkeypatch
):
    first, second = (order(len(LOG), 5, epoch)[0] for epoch in (0, 1))
    options = {"batch_size": batch_size, "predictions": tmp_path / "out"}
    expected = ox.io.train(LOG[np.append(first, second)], None, FEATURES, **options)
    progressive = np.loadtxt(tmp_path / "out")[: len(LOG)]
    LOG.write_csv(tmp_path / "log.csv")
    monkeypatch.setattr(shuffling, "MAX_ENTRIES", 500)
    with small_blocks(500):
        found = ox.io.train(
            tmp_path / "log.csv", None, FEATURES, passes=2, shuffle=True, seed=5, **options
        )
    assert_same(found.state, expected.state)
    assert_same(np.loadtxt(tmp_path / "out")[first], progressive)


@pytest.mark.parametrize("batch_size", slow_except([1, 7], 7))
def test_the_best_pass_is_the_model_of_so_many_passes(batch_size, tmp_path):
    def train(passes, **options):
        features = ox.io.Features(label="click", bits=12)  # The ids let it overfit.
        return ox.io.train(
            LOG, ox.ftrl(1.0), features, batch_size=batch_size, passes=passes, **options
        )

    runs = [train(passes) for passes in range(1, 9)]
    losses = [ox.io.evaluate(run, NEW).loss for run in runs]
    best, found = np.argmin(losses), train(8, holdout=NEW, save=tmp_path / "model")
    assert 0 < best < 7
    assert (found.best_pass, found.holdout.loss) == (best + 1, losses[best])
    assert_same(ox.io.load(tmp_path / "model").state, runs[best].state)
    assert_same(ox.io.resume(tmp_path / "model", LOG).state, runs[best + 1].state)


def test_a_sweep_saves_its_best_setting_at_that_settings_best_pass(tmp_path):
    rates, features = [0.01, 0.3, 3.0], ox.io.Features(label="click", bits=12)
    options = {"passes": 6, "holdout": NEW}
    sweep = ox.io.train(
        LOG, ox.ftrl(rates), features, num_models=3, save=tmp_path / "model", **options
    )
    best = min(
        (ox.io.train(LOG, ox.ftrl(rate), features, **options) for rate in rates),
        key=lambda run: run.holdout.loss,
    )
    assert sweep.best_pass == best.best_pass
    assert_close(ox.io.predict(tmp_path / "model", NEW), ox.io.predict(best, NEW))


@pytest.mark.parametrize("loss", ["logistic", "hinge", "squared", "poisson"])
def test_the_constant_is_fitted_to_the_training_rows(loss):
    trained = ox.io.train(LOG, None, FEATURES, loss=loss, holdout=NEW, normalize=False)
    mean = np.average(LOG["click"], weights=LOG["w"])
    for frame, found in [(LOG, trained.constant_loss), (NEW, trained.holdout_constant_loss)]:
        y, weights, ones = frame["click"].to_numpy(), frame["w"].to_numpy(), np.ones(len(frame))
        expected = {
            "logistic": log_loss(y, mean * ones, sample_weight=weights),
            "hinge": hinge_loss(y, np.sign(mean - 0.5) * ones, sample_weight=weights),
            "squared": np.average((y - mean) ** 2 / 2, weights=weights),
            "poisson": np.average(mean - y * np.log(mean), weights=weights),
        }
        assert found == pytest.approx(expected[loss])


@pytest.mark.parametrize("kind", ["classes", "rare", "amounts", "heavy"])
def test_sorted_labels_are_noticed_and_random_ones_are_not(kind):
    uniform = np.random.default_rng(0).random(2000)
    y = {
        "classes": uniform < 0.5,
        "rare": uniform < 0.01,
        "amounts": 1e9 + uniform,
        "heavy": uniform**-3,
    }[kind]
    loss = "logistic" if y.dtype == bool else "squared"
    for labels, expected in [(y, False), (np.sort(y), True), (np.sort(y)[::-1], True)]:
        frame = pl.DataFrame({"label": labels.copy()}).with_columns(x=1)
        assert ox.io.train(frame, loss=loss).sorted_by_label is expected
    assert not ox.io.train(frame, loss=loss, shuffle=True).sorted_by_label


@pytest.mark.parametrize("room", ["enough", "little", "none"])
def test_later_passes_parse_nothing_while_there_is_room(room, tmp_path, monkeypatch):
    log, scratch = clicks(), tmp_path / "scratch"
    log.write_csv(tmp_path / "log.csv")
    features = ox.io.Features(label="click", ignore=["price", "w"], bits=7)  # Some indices repeat.
    expected = ox.io.train([tmp_path / "log.csv"] * 3, None, features)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    if room != "none":
        scratch.mkdir()
        free = 10**9 if room == "enough" else 6000
        monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=free))
    with small_blocks(1000), mock.patch.object(text, "blocks", wraps=text.blocks) as reading:
        assert_same(
            ox.io.train(tmp_path / "log.csv", None, features, passes=3).state, expected.state
        )
    assert reading.call_count == (1 if room == "enough" else 3)
    assert not list(scratch.glob("*"))
