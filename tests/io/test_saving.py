import dataclasses
import json
import os
import stat
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import polars as pl
import pytest
import safetensors.numpy
from reading import COLUMNS, clicks
from support import RULES, assert_close, assert_same, rule, slow_except

import optax_ext as ox
from optax_ext._src.io.model.model import OPTIMIZERS

LOG, FEATURES = clicks(), ox.io.Features(**COLUMNS)
FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def trained():
    return ox.io.train(LOG, ox.ftrl(0.5, l1=0.1), FEATURES)


@pytest.fixture
def path(tmp_path, trained):
    ox.io.save(trained, tmp_path / "clicks.model")
    return tmp_path / "clicks.model"


@pytest.mark.parametrize("name", slow_except(RULES, "ftrl", "fobos"))
def test_resuming_equals_one_run_bit_for_bit(name, tmp_path):
    first = ox.io.train(LOG[:83], rule(name), FEATURES, save=tmp_path / "model")
    loaded = ox.io.load(tmp_path / "model")
    assert_same(loaded.state, first.state)
    assert (loaded.settings, loaded.features) == (first.settings, FEATURES)
    whole, resumed = ox.io.train(LOG, rule(name), FEATURES), ox.io.resume(loaded, LOG[83:])
    assert_same(resumed.state, whole.state)
    assert_same(ox.io.predict(resumed, LOG), ox.io.predict(whole, LOG))
    assert_same(loaded.state, first.state)


def test_a_batch_runs_on_across_saves(tmp_path):
    model, written = tmp_path / "model", tmp_path / "written"
    options = {"batch_size": 7, "intercept": False, "predictions": written}
    whole = ox.io.train(LOG, rule("fobos"), FEATURES, **options)
    expected = written.read_text()
    first = ox.io.train(LOG[:53], rule("fobos"), FEATURES, save=model, **options)
    assert_same(ox.io.predict(model, LOG), ox.io.predict(first, LOG))
    found = written.read_text()
    for part in (LOG[53:55], LOG[55:70], LOG[70:]):
        assert ox.io.resume(model, part, save=model, predictions=written).rows == len(part)
        found += written.read_text()
    assert found == expected
    assert_same(ox.io.load(model).state, whole.state)


def test_a_state_that_learnt_on_is_not_taken_back():
    first = ox.io.train(LOG[:53], rule("fobos"), FEATURES, batch_size=7, intercept=False)
    state, _ = first.learner.learn(first.state, next(ox.io.read(LOG[53:70], FEATURES)))
    assert ox.io.resume(dataclasses.replace(first, state=state), LOG[70:]).state.num_rows == 200


def test_version_1_opens_predicts_and_resumes():
    """The fixture is never written again. It ends in the middle of a batch."""
    log, model = FIXTURES / "version_1.csv", ox.io.load(FIXTURES / "version_1.model")
    expected = json.loads((FIXTURES / "version_1.json").read_text())
    later = {"normalize": False, "inferred": [], "text": [], "positive": None, "negative": None}
    assert model.settings == expected["settings"] | later
    assert_close(ox.io.predict(model, log), expected["predictions"])
    optimizer = ox.ftrl(0.5, l1=0.1, l2=0.2)
    assert_close(
        ox.io.predict(ox.io.resume(model, log), log),
        ox.io.predict(
            ox.io.train([log, log], optimizer, FEATURES, batch_size=7, normalize=False), log
        ),
    )


@pytest.mark.parametrize("name", ["version_1_raw", "version_2"])
def test_a_released_model_predicts_and_resumes_as_it_did(name, tmp_path):
    """Neither is written again, and each JSON holds what the release that saved it computed.

    Commit 93cffe7 saved the first, with an unscaled number and a column of fractions as categories.
    The second is a regression with a cross of a numeric column. Both end in the middle of a batch.
    """
    log, model = FIXTURES / "version_1.csv", FIXTURES / f"{name}.model"
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    assert_close(ox.io.predict(model, log), expected["predictions"])
    ox.io.resume(model, log, save=tmp_path / "model")
    assert_close(ox.io.predict(tmp_path / "model", log), expected["resumed"])


def test_version_3_predicts_and_resumes_as_it_did(tmp_path):
    """It is never written again. It has words, dates and classes, and ends in a batch's middle."""
    log, model = FIXTURES / "version_3.csv", FIXTURES / "version_3.model"
    expected = json.loads((FIXTURES / "version_3.json").read_text())
    assert_close(ox.io.predict(model, log), expected["predictions"])
    assert_close(ox.io.predict(ox.io.resume(model, log), log), expected["resumed"])


def test_the_size_follows_the_features_seen_and_the_bytes_repeat(path, trained, tmp_path):
    wide = dataclasses.replace(FEATURES, bits=22)
    ox.io.train(LOG, ox.adagrad(0.5), wide, save=tmp_path / "wide")
    assert (tmp_path / "wide").stat().st_size < path.stat().st_size + 200 < 4000
    ox.io.save(ox.io.load(path), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == path.read_bytes()


def test_a_learner_run_by_hand_is_saved_whole(dtype, tmp_path):
    learner = ox.linear_learner(ox.truncated_gradient(0.1, 0.01, every=3), 8, dtype=dtype)
    state = learner.init(np.arange(8) / 3, 0.5)
    state, _ = learner.learn(state, ox.SparseRows.from_indices([[1], [2]], [1, 0]))
    ox.io.save(ox.io.Model(learner, state, ox.io.Features(bits=3)), tmp_path / "model")
    assert_same(ox.io.load(tmp_path / "model").state, state)
    with pytest.raises(ValueError, match="hash into 16 weights, but the learner has 8"):
        ox.io.Model(learner, state, ox.io.Features(bits=4))


def test_no_cut_or_changed_byte_passes_unseen(path, trained):
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for end in (0, 5, 60, 900, len(whole) - 1):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"clicks\.model is .*cut short"):
            ox.io.load(path)
    for at in random.integers(len(whole), size=300):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"clicks\.model (is|has format version)"):
            ox.io.load(path)


def test_foreign_and_later_files_are_refused_by_name(path):
    later = path.read_bytes().replace(rb"format_version\": 3", rb"format_version\": 4")
    for content, message in [
        (later, "has format version 4.*upgrade"),
        (safetensors.numpy.save({"w": np.ones(2)}), "is a safetensors file, but not an optax-ext"),
        (LOG.write_csv().encode(), "is not an optax-ext model"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"clicks.model {message}"):
            ox.io.load(path)


@pytest.mark.parametrize("name", RULES)
def test_the_format_names_every_hyperparameter(name):
    update_rule = rule(name).rule
    stored = OPTIMIZERS[type(update_rule)]
    assert set(stored.hyperparameters) == set(update_rule._numeric_settings())


def test_an_optimizer_of_a_later_release_is_refused_by_name(path, trained, monkeypatch):
    kind = type(ox.ftrl(0.1).rule)
    with monkeypatch.context() as later:
        later.setitem(OPTIMIZERS, kind, OPTIMIZERS[kind]._replace(name="newer"))
        ox.io.save(trained, path)
    with pytest.raises(ValueError, match=r"clicks\.model cannot be opened: .* optimizer 'newer'"):
        ox.io.load(path)


def test_a_failed_save_leaves_the_last_model_and_no_litter(path, trained, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*clicks\.model"):
        ox.io.resume(path, LOG, save=path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_a_save_keeps_links_and_permissions(path, trained):
    path.chmod(0o640)
    (link := path.with_name("latest")).symlink_to(path)
    ox.io.resume(link, LOG, save=link)
    assert link.is_symlink()
    assert (ox.io.load(path).state.num_rows, stat.S_IMODE(path.stat().st_mode)) == (400, 0o640)


def test_saving_at_intervals_keeps_the_rows_before_a_fault(tmp_path):
    spoilt = LOG.with_columns(LOG["click"].clone().scatter(170, 5))
    with pytest.raises(ValueError, match="row 170 has the label 5"):
        ox.io.train(spoilt, rule("ftrl"), FEATURES, save=tmp_path / "model", save_every=50)
    assert_same(
        ox.io.load(tmp_path / "model").state, ox.io.train(LOG[:150], rule("ftrl"), FEATURES).state
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"save": "missing/model"}, "cannot write: No such file"),
        ({"predictions": "missing/out"}, "cannot write: No such file"),
        ({"save": "."}, "cannot write: Is a directory"),
        ({"save": "new/"}, "cannot write: Is a directory"),
        ({"save": "-"}, "regular file"),
        ({"save": "log.csv"}, "would destroy"),
        ({"save": "other.csv"}, "looks like data"),
        ({"predictions": "./log.csv"}, "would destroy"),
        ({"predictions": "model", "save": "model"}, "would destroy"),
        ({"save_every": 5}, "needs --save"),
        ({"save": "model", "save_every": 0}, "save_every must be"),
        ({"save": "model", "loss": lambda m, y: jnp.abs(m - y)}, "cannot be functions"),
        ({"save": "model", "optimizer": ox.sgd(optax.constant_schedule(1))}, "cannot be functions"),
    ],
)
def test_outputs_are_checked_before_any_row_is_read(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("log.csv", "other.csv"):
        pl.DataFrame({"label": ["not a number"]}).write_csv(name)
    with pytest.raises((OSError, ValueError), match=message):
        ox.io.train("log.csv", **{"optimizer": rule("ftrl"), **options})
    assert sorted(os.listdir()) == ["log.csv", "other.csv"]
