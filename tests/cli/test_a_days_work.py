"""Train, tune, resume, score and ask what mattered."""

import io
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_close

import optax_ext as ox

FLAGS = "--ignore id --weight w --bucket price --cross site:price --l1 0.1"
SETTINGS = FLAGS.split()


def test_resuming_predicts_as_one_run_does(command):
    command("train", "log.csv", "log.csv", *SETTINGS, "--batch-size", 7, "--save", "whole")
    command("train", "log.csv", *SETTINGS, "--batch-size", 7, "--save", "model")
    assert command("train", "log.csv", "--resume", "model", "--save", "model")[0] == 0
    code, output = command("predict", "model", "log.csv")
    assert (code, output) == command("predict", "whole", "log.csv")
    assert (
        np.array(output.split(), np.float32).tolist() == ox.io.predict("whole", "log.csv").tolist()
    )
    summary = json.loads(command("evaluate", "model", "log.csv", "--json")[1])
    assert summary == ox.io.evaluate("whole", "log.csv")._asdict()


def test_a_flag_may_repeat_a_resumed_model_but_not_contradict_it(command):
    command("train", "log.csv", *SETTINGS, "--save", "model")
    for flags in (FLAGS, "--label 1 --ignore ID --cross 3:site --bits 20 --l2 0"):
        assert command("train", "log.csv", "--resume", "model", *flags.split())[0] == 0
    for flags in [
        *("--optimizer rda", "--bits 18", "--positive 0", "--text site"),
        *(
            "--loss hinge",
            "--no-intercept",
            "--batch-size 2",
            "--no-header",
            "--label id",
            "--no-normalize",
            "--category price",
        ),
        *("--weight id", "--ignore id,site", "--numeric price", "--bucket id", "--cross id:site"),
    ]:
        assert (
            "contradicts the model's"
            in command("train", "log.csv", "--resume", "model", *flags.split())[0]
        )
    assert "has no rho" in command("train", "log.csv", "--resume", "model", "--rho", 1)[0]
    assert (
        "trained on a table"
        in command("train", "log.csv", "--resume", "model", "--format", "vw")[0]
    )
    assert "would destroy" in command("predict", "model", "log.csv", "--predictions", "model")[0]


def test_a_sweep_is_the_grid_of_its_lists(command):
    flags = ["train", "log.csv", "--l1", "0.1,5", "--learning-rate", "0.01,1", "--l2", 1]
    summary = json.loads(command(*flags, "--json", "--save", "model", "--predictions", "out")[1])
    grid = list(itertools.product([0.01, 1], [0.1, 5]))
    assert [(model["learning_rate"], model["l1"]) for model in summary["sweep"]] == grid
    alone = [ox.io.train("log.csv", ox.ftrl(rate, l1=l1, l2=1)) for rate, l1 in grid]
    for name in ("loss", "auc", "nonzero"):
        assert_close(
            [model[name] for model in summary["sweep"]], [getattr(model, name) for model in alone]
        )
        assert summary[name] == summary["sweep"][2][name]
    assert (summary["best"], ox.io.load("model").settings) == (2, alone[2].settings)
    assert np.loadtxt("out").shape == (60, 4)
    table = command(*flags, "--holdout", "log.csv", "--passes", 2)[1].splitlines()
    assert table[0].split()[:4] == ["--learning-rate", "--l1", "loss", "AUC"]
    assert [line.endswith("best") for line in table[1:5]] == [False, False, True, False]
    assert "--learning-rate 1 --l1 0.1, by held-out loss" in table[8]


def test_json_is_strict_where_a_model_overflows(command):
    flags = ["--optimizer", "truncated_gradient", "--loss", "squared", "--learning-rate", "1e9,0.1"]
    flags += ["--no-normalize", "--every", "1,3"]
    output = command("train", "log.csv", *flags, "--save", "model", "--json")[1]
    failed = json.loads(output, parse_constant=pytest.fail)["sweep"][0]
    assert (failed["loss"], failed["overflowed_at"][:13]) == (None, "log.csv, line")
    report = json.loads(command("inspect", "model", "--json")[1], parse_constant=pytest.fail)
    assert report["settings"]["threshold"] == "inf"


def test_inspection_shows_a_cells_control_codes_as_text(command, tmp_path):
    (tmp_path / "odd.csv").write_text('label,x\n1,"a\n\x1b[2Jé"\n')
    command("train", "odd.csv", "--save", "model")
    assert "give data files" in command("inspect", "model")[1]
    output = command("inspect", "model", "odd.csv")[1]
    assert output.splitlines()[-1].endswith(r"1  x=a\n\x1b[2Jé")
    assert "non-zero weights  1 (100.0% of those seen)" in output


PUBLIC = {
    "clicks/criteo_train_tiny.csv": ("--ignore Id", 1_999),
    "clicks/avazu_train_10k.csv.gz": ("--label click --ignore id", 9_999),
    "libsvm/a9a.gz": ("--format libsvm", 32_561),
    "libsvm/a9a.t.gz": ("--format libsvm", 16_281),
    "libsvm/agaricus.txt.train": ("--format libsvm", 6_513),
    "libsvm/agaricus.txt.test": ("--format libsvm", 1_611),
    "libsvm/heart_scale": ("--format libsvm", 270),
    "libsvm/rcv1_100.libsvm": ("", 100),
    "libsvm/rcv1_1000.libsvm.gz": ("", 1_000),
    "vw/0001.dat": ("--format vw", 200),
    "vw/0002.dat": ("--format vw --loss squared", 1_000),
    "vw/0080.dat": ("--format vw --loss squared", 4),
    "vw/big-constant.dat": ("--format vw --loss squared", 100),
    "vw/houses": ("--format vw", 3),
    "vw/ml100k_small_train": ("--format vw --loss squared --cross u:i", 237),
    "vw/multi_namespace.dat": ("--format vw --cross A:B", 5),
    "vw/rcv1_small.dat.gz": ("--format vw", 1_000),
    "vw/rcv1_small_test.data": ("--format vw", 500),
}


@pytest.mark.parametrize("name", PUBLIC)
def test_every_public_file_trains(name, command, data):
    flags, rows = PUBLIC[name]
    output = command("train", data / name, *flags.split(), "--passes", 2, "--json")[1]
    summary = json.loads(output)
    assert summary["rows"] == rows
    assert summary["last_pass_loss"] < summary["loss"]


def test_the_unlabelled_criteo_file_is_scored(command, data):
    flags = ["--no-header", "--label", 0, "--bucket", "1..13", "--l1", 1, "--save", "model"]
    command("train", data / "clicks" / "criteo_train_10k.tsv.gz", *flags)
    output = command("predict", "model", data / "clicks" / "criteo_test_10k_unlabelled.tsv.gz")[1]
    predictions = np.array(output.splitlines(), float)
    assert (len(predictions), ox.io.load("model").settings["bucket"]) == (10_000, [*range(1, 14)])
    assert predictions.mean() == pytest.approx(0.218, abs=0.03)  # The rate of clicks in training.
    assert predictions.std() > 0.1


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_predictions_on_standard_output_stand_alone(name, command, monkeypatch):
    command("train", "log.csv", "--predictions", "out")
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    assert command("train", "log.csv", "--predictions", name) == (0, Path("out").read_text())
    assert "progressive loss" in sys.stderr.getvalue()
