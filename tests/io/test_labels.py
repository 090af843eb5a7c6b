"""Labels as people write them."""

import numpy as np
import polars as pl
import pytest
from reading import small_blocks
from sklearn.metrics import log_loss, roc_auc_score
from support import assert_close, assert_same

import optax_ext as ox

RANDOM = np.random.default_rng(0)
SITES = RANDOM.integers(4, size=60)
CLICKS = (RANDOM.random(60) < 0.2 + SITES / 5).astype(int)


def log(negative, positive):
    return pl.DataFrame({"label": [(negative, positive)[click] for click in CLICKS], "x": SITES})


@pytest.mark.parametrize(
    ("negative", "positive", "flag", "is_stored"),
    [
        ("no", "yes", None, True),
        (" No", "YES ", None, True),
        ("N", "Y", None, True),
        ("f", "t", None, True),
        ("FALSE", "True", None, False),
        (1, 2, None, True),
        ("1.0", "2.0", None, True),
        ("ham", "spam", "Spam", True),
        ("None", "some", "some", True),
        (2, 1, 1, True),
        (True, False, False, True),
        ("yes", "no", "no", True),
        ("n", "f", "f", True),
    ],
)
def test_two_classes_give_the_model_of_0_and_1(negative, positive, flag, is_stored, tmp_path):
    frame, expected = log(negative, positive), ox.io.train(log(0, 1))
    ox.io.train(frame[:30], None, ox.io.Features(positive=flag), save=tmp_path / "model")
    resumed = ox.io.resume(tmp_path / "model", frame[30:])
    assert_same(resumed.state, expected.state)
    assert ox.io.evaluate(resumed, frame) == ox.io.evaluate(expected, log(0, 1))
    assert (resumed.settings["negative"] is not None) == is_stored
    assert next(ox.io.read(frame, resumed.features)).y.tolist() == CLICKS.tolist()


def test_the_mapping_holds_in_a_file_of_one_class():
    model = ox.io.train(log(1, 2))
    ones = log(1, 2).filter(label=1)
    expected = -np.log1p(-ox.io.predict(model, ones)).mean()
    assert ox.io.evaluate(model, ones).loss == pytest.approx(expected)


def test_words_are_classes_in_every_format(tmp_path):
    rows = log("ham", "spam").rows()
    for name, line, options in [
        ("log.vw", "{} | {}", {}),
        ("log.libsvm", "{} {}:1", {}),
        ("log.csv", "{},{}", {"header": False}),
    ]:
        (tmp_path / name).write_text("".join(line.format(*row) + "\n" for row in rows))
        features = ox.io.Features(positive="spam", label=0 if options else None)
        with small_blocks(1):
            model = ox.io.train(tmp_path / name, None, features, **options)
        assert_close(
            ox.io.predict(model, tmp_path / name), ox.io.predict(ox.io.train(log(0, 1)), log(0, 1))
        )


@pytest.mark.parametrize("block", [1, 2**22])
@pytest.mark.parametrize(
    ("labels", "flag", "message"),
    [
        ("0 1 2", None, "line 4 has the label 2, and there are more than two classes"),
        ("yes no maybe", None, "line 4 has the label 'maybe', and there are more than two"),
        ("a b c", "a", "line 4 has the label 'c', and there are more than two"),
        ("-1 1 0", None, "line 4 .* more than two classes"),
        ("-1 1 0.5", None, "line 4 .* more than two classes"),
        ("ham spam", None, "line 2 has the label 'ham'. Name the positive class.*--positive"),
        ("2 4", None, "--positive"),
        ("f m", None, "line 3 .*--positive"),
        ("ham spam", "spma", "line 3 has the label 'spam', but the positive class is 'spma'"),
        ("spam NA ham", "spam", "line 3 has no label"),
        ("spam ?", "spam", "line 3 has no label"),
    ],
)
def test_labels_in_doubt_are_explained(labels, flag, message, block, tmp_path):
    (tmp_path / "log.csv").write_text("label,x\n" + "".join(f"{y},a\n" for y in labels.split()))
    with small_blocks(block), pytest.raises(ValueError, match=message):
        ox.io.train(tmp_path / "log.csv", None, ox.io.Features(positive=flag))


def test_a_regression_keeps_1_and_2_as_numbers():
    model = ox.io.train(log(1, 2), loss="squared")
    assert model.settings["positive"] is None
    assert ox.io.predict(model, log(1, 2)).mean() == pytest.approx(1 + CLICKS.mean(), abs=0.05)


def test_rates_are_learnt_by_the_cross_entropy(tmp_path):
    rates = np.clip(SITES / 3 + RANDOM.normal(0, 0.1, 60), 0, 1)
    weights, margins = np.zeros(4), []
    for site, rate in zip(SITES, rates, strict=True):
        margins.append(weights[site])
        weights[site] -= 0.5 * (1 / (1 + np.exp(-weights[site])) - rate)
    frame = pl.DataFrame({"label": rates, "x": SITES})
    model = ox.io.train(frame, ox.sgd(0.5), intercept=False)
    assert_close(ox.io.predict(model, frame, margins=True), weights[SITES])
    # Each row is a positive and a negative one, with those weights.
    twice = np.repeat([1, 0], 60), np.tile(1 / (1 + np.exp(-np.array(margins))), 2)
    shares = np.concatenate([rates, 1 - rates])
    assert model.loss == pytest.approx(log_loss(*twice, sample_weight=shares))
    assert model.auc == pytest.approx(roc_auc_score(*twice, sample_weight=shares), abs=1e-3)
    constant = log_loss(twice[0], np.full(120, rates.mean()), sample_weight=shares)
    assert model.constant_loss == pytest.approx(constant)
    with pytest.raises(ValueError, match="this loss takes 0 and 1"):
        ox.io.train(frame, loss="hinge")


def test_rates_beside_a_numeric_column_are_calibrated():
    x = RANDOM.normal(size=4000)
    frame = pl.DataFrame({"label": 1 / (1 + np.exp(2 - x)), "x": x})
    assert np.abs(ox.io.predict(ox.io.train(frame), frame) - frame["label"].to_numpy()).max() < 0.03
