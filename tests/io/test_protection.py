"""No output replaces data."""

import os
import sys
import threading

import numpy as np
import polars as pl
import pytest
from reading import COLUMNS, clicks

import optax_ext as ox
from optax_ext._src.io import outputs, score_lines

LOG, FEATURES = clicks(), ox.io.Features(**COLUMNS)
DATA = [
    b"label,x\n1,a\n",
    b"1\n0\n1\n",
    b"1.0\n0.0\n1.0\n",
    b"0.5\t1.25\n0.75\t2.5\n",
    b"0.5\tRio\n0.75\tOslo\n",
    b"1.000000e+00\n5.000000e-01\n",
    b"0.50\n1.25\n",
    b"-3.5\n1.25\n20.1\n",
    b"0.0\t0.0\t0.0\n0.1\t1.25\t-3.5\n",
    b"1.0\t0.12345679\n0.0\t0.9876543\n",
    b"0.1234567890123456\t0.9876543210987654\n",
    b"1 1:0.5\n",
    b'{"optax-ext": "notes"}',
    b"\x1f\x8b\x08\x00",
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    LOG.write_csv("log.csv")
    ox.io.train("log.csv", None, FEATURES, save="model")


@pytest.mark.parametrize("content", DATA)
def test_a_file_of_anything_else_is_kept_whatever_its_name(content, tmp_path):
    (tmp_path / "day1").write_bytes(content)
    for write in (
        lambda: ox.io.train(LOG, None, FEATURES, save="day1"),
        lambda: ox.io.train(LOG, None, FEATURES, predictions="day1"),
        lambda: ox.io.train(LOG, None, FEATURES, num_models=3, predictions="day1"),
        lambda: ox.io.resume("model", LOG, save="day1"),
        lambda: ox.io.predict("model", LOG, output="day1"),
        lambda: ox.io.save(ox.io.load("model"), "day1"),
    ):
        with pytest.raises(ValueError, match="day1 looks like data"):
            write()
    assert (tmp_path / "day1").read_bytes() == content
    assert sorted(os.listdir()) == ["day1", "log.csv", "model"]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_number_that_we_write_is_known_as_a_prediction(dtype, tmp_path):
    bits = np.random.default_rng(0).bytes(80_000)
    numbers = np.append(
        np.frombuffer(bits, dtype), np.array([0, -0.0, 1, 1e7, 1e16, np.inf], dtype)
    )
    (tmp_path / "out").write_bytes(score_lines.plain(numbers[:, None]))
    assert ox.io.predict("model", LOG, output="out") is None
    assert len(np.loadtxt("out")) == len(LOG)


def test_earlier_outputs_and_empty_files_are_replaced(tmp_path):
    for name in ("out", "empty"):
        (tmp_path / name).touch()
    for models in (3, 3, None, 2):
        ox.io.train(LOG, None, FEATURES, num_models=models, predictions="out", save="empty")
        assert np.loadtxt("out", ndmin=2).shape == (200, models or 1)
    ox.io.train(LOG, ox.ftrl([0.1, 1]), FEATURES, num_models=2, predictions="out", shuffle=True)
    ox.io.predict("model", LOG, output="out")
    (tmp_path / "out").write_text("99465304.0\n123456790.0\n")  # Mean counts.
    ox.io.predict("model", LOG, output="out")
    (tmp_path / "log.vw").write_text("1 'first | a\n0 | b\n")
    model = ox.io.train("log.vw")
    for tags in (True, True, False):
        ox.io.predict(model, "log.vw", output="tagged", tags=tags)
    assert np.loadtxt("tagged").shape == (2,)


def test_an_input_that_is_like_predictions_is_kept_by_any_spelling(tmp_path, monkeypatch):
    frame = pl.DataFrame({"label": [0, 1], "x": [0.25, 0.5]})
    frame.write_csv("first.csv", include_header=False)
    model = ox.io.train("first.csv", None, ox.io.Features(label=0), header=False)
    (tmp_path / "new.csv").write_text("0.25\n0.5\n")
    os.symlink("new.csv", "soft")
    os.link("new.csv", "hard")
    with open("new.csv") as stdin, open("new.csv", "a") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", stdout)
        for source in ("new.csv", "-", "hard"):
            for output in ("./new.csv", "soft", "hard", "-", f"/dev/fd/{stdin.fileno()}"):
                with pytest.raises(ValueError, match="would destroy a file that this run uses"):
                    ox.io.predict(model, source, output=output)
    assert (tmp_path / "new.csv").read_text() == "0.25\n0.5\n"


@pytest.mark.parametrize("output", ["save", "predictions"])
def test_data_that_appears_during_a_run_is_kept(output, tmp_path):
    os.mkfifo("pipe.csv")

    def feed():
        with open("pipe.csv", "w") as pipe:
            (tmp_path / "out").write_text("notes")
            pipe.write(LOG.write_csv())

    threading.Thread(target=feed, daemon=True).start()
    with pytest.raises(ValueError, match="out looks like data"):
        ox.io.train("pipe.csv", None, FEATURES, **{output: "out"})
    assert (tmp_path / "out").read_text() == "notes"


def test_a_model_that_a_run_will_save_is_refused_to_others_but_may_be_read():
    os.symlink("model", "latest")
    with outputs.save_lock("model"):
        for write in (
            lambda: ox.io.resume("model", LOG, save="latest"),
            lambda: ox.io.train(LOG, None, FEATURES, save="model"),
            lambda: ox.io.save(ox.io.load("model"), "model"),
        ):
            with pytest.raises(ValueError, match="Another run is going to save"):
                write()
        assert ox.io.resume("model", LOG, save="other").state.num_rows == 400
    assert ox.io.resume("model", LOG, save="model").state.num_rows == 400


def test_a_loaded_model_does_not_replace_what_another_run_has_saved_since():
    loaded = ox.io.load("model")
    for rows in (10, 20):  # As when a notebook's cell is run again.
        ox.io.resume(loaded, LOG[:rows], save="model")
    ox.io.resume("model", LOG[:5], save="model")
    with pytest.raises(ValueError, match="Another run has saved model since"):
        ox.io.resume(loaded, LOG, save="model")
    with pytest.raises(ValueError, match="Another run has saved model since"):
        ox.io.save(ox.io.resume(loaded, LOG), "model")
    assert ox.io.load("model").state.num_rows == 225
