"""New rows are read as the model's were."""

import numpy as np
import polars as pl
import pytest
from reading import COLUMNS, clicks, index, small_blocks
from scipy.special import expit
from sklearn.metrics import log_loss, roc_auc_score
from support import assert_close, assert_same, rule

import optax_ext as ox

LOG, NEW, FEATURES = clicks(), clicks(80, seed=1), ox.io.Features(**COLUMNS)


@pytest.fixture(scope="module")
def trained():
    by_position = ox.io.Features(
        **COLUMNS | {"label": 1, "ignore": 0, "numeric": 4, "cross": "2:3"}
    )
    return ox.io.train(LOG, rule("ftrl"), by_position)


@pytest.mark.parametrize(
    ("loss", "link"), [("logistic", expit), ("poisson", np.exp), ("hinge", np.positive)]
)
def test_a_prediction_is_the_link_of_the_documented_weights(loss, link, tmp_path):
    features = ox.io.Features(label="click", numeric="price", bits=12)
    trained = ox.io.train(LOG["click", "site", "price"], rule("ftrl"), features, loss=loss)
    coef, intercept = map(np.asarray, trained.learner.params(trained.state))
    margins = coef[[index("site", site, 12) for site in NEW["site"]]] + intercept
    margins += coef[index("price", "", 12)] * NEW["price"].to_numpy()
    found = ox.io.predict(trained, NEW["price", "site"])
    assert_close(found, link(margins))
    assert_close(ox.io.predict(trained, NEW["price", "site"], margins=True), margins)
    assert ox.io.predict(trained, NEW["price", "site"], output=tmp_path / "out") is None
    assert_same(np.loadtxt(tmp_path / "out", np.float32), found)


def test_columns_are_known_by_name_however_they_were_given(trained):
    expected = ox.io.predict(trained, NEW)
    for frame in (
        NEW.drop("click", "id", "w").select(reversed(["site", "hour", "price", "count"])),
        NEW.with_columns(click=pl.lit("?"), w=None).rename(str.upper),
    ):
        assert_same(ox.io.predict(trained, frame), expected)
    with pytest.warns(UserWarning, match="new to the model, and left out: 'note'"):
        assert_same(ox.io.predict(trained, NEW.with_columns(note="id")), expected)
    with pytest.raises(ValueError, match="lacks columns that the model was trained on: 'site'"):
        ox.io.predict(trained, NEW.drop("site"))
    assert ox.io.predict(trained, NEW[:0]).shape == (0,)


def test_resuming_lets_categories_come_and_go_as_one_run_does(tmp_path):
    monday, tuesday = tmp_path / "monday.csv", tmp_path / "tuesday.csv"
    LOG["click", "site", "hour"].write_csv(monday)
    NEW["count", "site", "click"].write_csv(tuesday)
    features = ox.io.Features(label="click", bits=12)
    first = ox.io.train(monday, rule("ftrl"), features)
    with pytest.warns(UserWarning, match="'hour'|'count'") as caught:
        resumed = ox.io.resume(first, tuesday)
    assert len(caught) == 2
    with pytest.warns(UserWarning, match="has the columns 'count', 'hour'"):
        assert_same(resumed.state, ox.io.train([monday, tuesday], rule("ftrl"), features).state)
    with_hour = ox.io.predict(resumed, NEW["count", "site", "hour"])
    assert (with_hour != ox.io.predict(resumed, tuesday)).any()
    with pytest.raises(ValueError, match=r"lacks columns .*'click'"):
        ox.io.resume(first, NEW["site", "hour"])


def test_without_a_header_the_label_may_be_absent_and_the_dialect_is_remembered(tmp_path):
    def written(frame):
        frame.write_csv(tmp_path / "log.txt", include_header=False, separator="|")
        return tmp_path / "log.txt"

    features = ox.io.Features(label=1, ignore=0, numeric=4, cross="2:5", bits=12)
    dialect = {"format": "csv", "header": False, "separator": "|"}
    ox.io.train(written(LOG), rule("ftrl"), features, save=tmp_path / "model", **dialect)
    model = ox.io.load(tmp_path / "model")
    expected = model.learner.predict(
        model.state, *ox.io.read(written(NEW), model.features, **dialect)
    )
    with small_blocks(500):
        for source in (written(NEW.drop("click")), NEW):
            assert_same(ox.io.predict(model, source, margins=True), np.asarray(expected))
    with pytest.raises(ValueError, match="5 columns, but the model takes 7, or one fewer"):
        ox.io.predict(model, written(NEW.drop("click", "id")))
    with pytest.raises(ValueError, match=r"6 columns, but the model takes 7\."):
        ox.io.resume(model, written(NEW.drop("click")))


def test_another_kind_of_file_is_refused_and_libsvm_needs_no_label(trained, tmp_path):
    (tmp_path / "log.svm").write_text("1 1:1\n0 2:1\n")
    (tmp_path / "new.txt").write_text("1:1\n? 2:1\n")
    with pytest.raises(ValueError, match="is LIBSVM text, but the model was trained on a table"):
        ox.io.predict(trained, tmp_path / "log.svm")
    model = ox.io.train(tmp_path / "log.svm", ox.sgd(1.0), intercept=False)
    assert ox.io.predict(model, tmp_path / "new.txt", margins=True).tolist() == [0.5, -0.5]


def test_a_fault_leaves_earlier_predictions_whole(trained, tmp_path):
    (tmp_path / "out").write_text("0.25\n")
    with pytest.raises(ValueError, match=r"row 0 has the value 1e\+30"):
        ox.io.predict(trained, NEW.with_columns(price=1e30), output=tmp_path / "out")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["0.25\n"]


def test_evaluation_matches_scikit_learn(trained):
    found, predictions = ox.io.evaluate(trained, NEW), ox.io.predict(trained, NEW)
    loss, auc = (
        f(NEW["click"], predictions, sample_weight=NEW["w"]) for f in (log_loss, roc_auc_score)
    )
    assert found == (80, pytest.approx(loss, abs=1e-6), pytest.approx(auc, abs=1e-3))
    assert ox.io.train(LOG, rule("ftrl"), FEATURES, holdout=NEW).holdout == found
    with pytest.warns(UserWarning, match="lacks columns .*'w'"):
        unweighted = ox.io.evaluate(trained, NEW.drop("w"))
    assert unweighted.loss == pytest.approx(log_loss(NEW["click"], predictions), abs=1e-6)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_passes_equal_repeated_rows_but_only_the_first_is_progressive(batch_size, tmp_path):
    def train(frame, name, **options):
        options |= {"batch_size": batch_size, "predictions": tmp_path / name}
        return ox.io.train(frame, rule("ftrl"), FEATURES, **options)

    trained, repeated = train(LOG, "passes", passes=3), train(pl.concat([LOG] * 3), "repeated")
    assert_same(trained.state, repeated.state)
    first, _, last = np.loadtxt(tmp_path / "repeated").reshape(3, -1)
    assert_same(np.loadtxt(tmp_path / "passes"), first)
    losses = [log_loss(LOG["click"], own, sample_weight=LOG["w"]) for own in (first, last)]
    assert [trained.rows, trained.loss, trained.last_pass_loss] == pytest.approx([200, *losses])


def test_a_bad_holdout_is_found_before_training(tmp_path):
    options = {"save": tmp_path / "model", "save_every": 1}
    with pytest.raises(ValueError, match="has the label 3"):
        ox.io.train(LOG, rule("ftrl"), FEATURES, holdout=NEW.with_columns(click=3), **options)
    assert not list(tmp_path.iterdir())


def test_inspection_names_the_heaviest_weights(trained):
    coef, intercept = map(np.asarray, trained.learner.params(trained.state))
    report = ox.io.inspect(trained, LOG, top=1000)
    heaviest = {own["names"][0]: own for own in report["heaviest"]}
    assert_close(
        [own["weight"] for own in report["heaviest"]],
        [coef[own["index"]] for own in report["heaviest"]],
    )
    sizes = [abs(own["standardized"]) for own in report["heaviest"]]
    assert (sizes, len(sizes)) == (sorted(sizes, reverse=True), np.count_nonzero(coef))
    assert (report["rows"], report["nonzero"]) == (200, np.count_nonzero(coef))
    assert report["seen"] == len(np.unique(next(ox.io.read(LOG, FEATURES))._indices))
    assert report["intercept"] == pytest.approx(intercept)
    for name, column, text, count in [
        ("site=s0", "site", "s0", (LOG["site"] == "s0").sum()),
        ("price", "price", "", 200),
        ("count in [16, 32)", "count", "2^4", LOG["count"].is_between(16, 31).sum()),
    ]:
        assert (heaviest[name]["index"], heaviest[name]["count"]) == (
            index(column, text, 12),
            count,
        )
    assert any(name.startswith("hour=") and " * site=s" in name for name in heaviest)


def test_features_that_collide_are_all_named():
    log = pl.DataFrame({"label": [1] * 4, "x": [*"abbc"]})
    report = ox.io.inspect(ox.io.train(log, ox.sgd(1.0), ox.io.Features(bits=1)), log)
    for own in report["heaviest"]:
        assert own["names"] == [f"x={x}" for x in "bac" if index("x", x, 1) == own["index"]]
    assert sum(own["count"] for own in report["heaviest"]) == 4


@pytest.fixture
def small(tmp_path):
    """Trains on one text, and returns a function that predicts on another."""

    def small(text, features=None, name="log.csv", **dialect):
        path = tmp_path / name
        path.write_text(text)
        model = ox.io.train(path, ox.ftrl(1.0), features, passes=20, **dialect)

        def predict(text, **dialect):
            path.write_text(text)
            return ox.io.predict(model, path, **dialect).round(1).tolist()

        return predict

    return small


def test_a_row_of_empty_cells_counts_where_the_labels_are_empty_too(small):
    predict = small("label,a,b\n1,p,x\n0,q,y\n")
    assert predict("label,a,b\n,p,x\n,,\n,q,y\n") == [1, 0.5, 0]
    assert predict("label,a,b\n1,p,x\n,,\n0,q,y\n,,\n") == [1, 0]


def test_a_models_quoting_is_remembered_and_can_be_overridden(small):
    predict = small("label,a,b\n1,p,x\n0,q,y\n", quoting=False)
    with pytest.warns(UserWarning, match="4 features, of which the model has seen 0"):
        assert predict('a,b\n"p","x"\n"q","y"\n') == [0.5, 0.5]
    assert predict('a,b\n"p","x"\n"q","y"\n', quoting=True) == [1, 0]


def test_without_a_header_shifted_rows_are_pointed_out(small):
    predict = small("1,p,x\n0,q,y\n", ox.io.Features(label=0), header=False)
    assert predict("?,p,x\n,q,y\n") == [1, 0]
    with pytest.warns(UserWarning, match="line 1 is scored as a row.*If it is a header"):
        predict("a,b\np,x\nq,y\n")
    with pytest.raises(ValueError, match="line 1 has 'p' as its label"):
        predict("p,x,\nq,y,\n")
    with pytest.raises(ValueError, match="line 1 has 'label,a' as its label"):
        small("1 1:1\n", name="log.svm")("label,a\n1,p\n")
