import functools
import pickle

import numpy as np
import polars as pl
import pytest
import textbook
from reading import small_blocks
from sklearn.datasets import dump_svmlight_file
from sklearn.metrics import log_loss, roc_auc_score
from support import RULES, assert_close, assert_same, problem, rule

import optax_ext as ox

X, Y, WEIGHTS = problem()
FEATURES = ox.io.Features(bits=6)
train_raw = functools.partial(ox.io.train, normalize=False)


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / "monday.svm", tmp_path / "tuesday.svm"]
    for path, part in zip(paths, [slice(53), slice(53, None)], strict=True):
        dump_svmlight_file(X[part], Y[part], str(path))
    return paths


@pytest.mark.parametrize("batch_size", [1, 7, 150])
def test_neither_files_nor_blocks_end_a_batch(files, batch_size):
    margins, coef, _ = textbook.linear("ftrl", RULES["ftrl"], X, Y, batch_size=batch_size)
    trained = train_raw(files, rule("ftrl"), FEATURES, batch_size=batch_size)
    assert_close(trained.learner.params(trained.state)[0][:40], coef)
    assert (trained.rows, trained.nonzero) == (200, np.count_nonzero(coef))
    assert trained.loss == pytest.approx(log_loss(Y, 1 / (1 + np.exp(-margins))), abs=1e-6)
    assert trained.auc == pytest.approx(roc_auc_score(Y, margins), abs=3e-4)
    with small_blocks(1000):
        assert_same(
            train_raw(files, rule("ftrl"), FEATURES, batch_size=batch_size).state, trained.state
        )


def test_scores_are_weighted_and_one_for_each_model(tmp_path):
    names = [f"x{at}" for at in range(40)]
    path, header = tmp_path / "log.csv", ",".join(["label", "w", *names])
    np.savetxt(path, np.column_stack([Y, WEIGHTS, X]), delimiter=",", header=header, comments="")
    features = ox.io.Features(weight="w", numeric=names)
    trained = train_raw(path, ox.ftrl(0.3, l1=[0.1, 1.0]), features, num_models=2)
    for model, l1 in enumerate([0.1, 1.0]):
        margins, coef, _ = textbook.linear("ftrl", {"learning_rate": 0.3, "l1": l1}, X, Y, WEIGHTS)
        loss = log_loss(Y, 1 / (1 + np.exp(-margins)), sample_weight=WEIGHTS)
        auc = roc_auc_score(Y, margins, sample_weight=WEIGHTS)
        assert trained.loss[model] == pytest.approx(loss, abs=1e-6)
        assert trained.auc[model] == pytest.approx(auc, abs=3e-4)
        assert trained.nonzero[model] == np.count_nonzero(coef)


@pytest.mark.parametrize(
    ("loss", "slope", "value"),
    [
        ("squared", "squared", lambda m: (m - Y) ** 2 / 2),
        (lambda m, y: (m - y) ** 2 / 2, "squared", lambda m: (m - Y) ** 2 / 2),
        ("hinge", "hinge", lambda m: np.maximum(0, 1 - (2 * Y - 1) * m)),
        ("poisson", "poisson", lambda m: np.exp(m) - Y * m),
    ],
)
def test_each_loss_is_reported(files, loss, slope, value):
    trained = train_raw(files, rule("ftrl"), FEATURES, loss=loss)
    margins = textbook.linear("ftrl", RULES["ftrl"], X, Y, loss=slope)[0]
    assert trained.loss == pytest.approx(value(margins).mean(), abs=1e-6)
    assert (trained.auc is None) == (slope != "hinge")


def test_the_progress_bar_is_shown_on_request(files, capsys):
    ox.io.train(files, rule("ftrl"), FEATURES)
    assert capsys.readouterr() == ("", "")
    ox.io.train(files, rule("ftrl"), FEATURES, progress=True)
    assert "0%|" in capsys.readouterr().err


def test_new_rows_are_hashed_as_in_training_or_refused():
    frame = pl.DataFrame({"click": [1, 0] * 50, "site": ["a", "b"] * 50})
    trained = ox.io.train(frame, ox.ftrl(1.0), ox.io.Features(label="click", bits=8))
    trained = pickle.loads(pickle.dumps(trained))
    (rows,) = ox.io.read(frame[:2].drop("click"), trained.features)
    assert np.sign(trained.learner.predict(trained.state, rows)).tolist() == [1, -1]
    (rows,) = ox.io.read(frame[:2].drop("click"), ox.io.Features(bits=6))
    with pytest.raises(ValueError, match="hashed into 64 features, but the learner has 256"):
        trained.learner.predict(trained.state, rows[:1])
    with pytest.raises(ValueError, match=r"label names the column 'click'.*'site'"):
        ox.io.train(frame.drop("click"), ox.ftrl(1.0), trained.features)


def test_one_class_has_no_auc(tmp_path):
    (tmp_path / "log.svm").write_text("1 1:1\n1 2:1\n")
    assert ox.io.train(tmp_path / "log.svm", rule("ftrl"), FEATURES).auc is None


@pytest.mark.parametrize("batch_size", [1, 7])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("2 1:1", "has the label 2"),
        ("-1 1:1", "has the label -1.0, after rows labelled 0"),
        ("1 1:1e30", "has the value 1e.30, whose square"),
    ],
)
def test_a_row_that_the_learner_refuses_is_named_by_its_line(files, line, message, batch_size):
    files[1].write_text(f"\n{line}\n1 1:1\n")
    with pytest.raises(ValueError, match=f"tuesday.svm, line 2 {message}"):
        ox.io.train(files, rule("ftrl"), FEATURES, batch_size=batch_size)


def test_divergence_is_an_error(files):
    with pytest.raises(ValueError, match=r"monday\.svm, line \d+ makes the step overflow"):
        train_raw(files, ox.sgd(1e6), FEATURES, loss="squared")


def test_a_missing_file_is_found_before_any_is_read(files):
    files[0].write_text("not LIBSVM")
    with pytest.raises(FileNotFoundError, match="wednesday"):
        ox.io.train([files[0], files[0].with_name("wednesday.svm")], rule("ftrl"), FEATURES)
