import json
import math
import subprocess
import sys

import matplotlib.image
import pytest
from support import slow

import optax_ext as ox


def test_the_criteo_sample(command, data):
    flags = ["--no-header", "--label", 0, "--l1", 1, "--l2", 1, "--no-intercept", "--json"]
    code, output = command("train", data / "clicks" / "criteo_train_10k.tsv.gz", *flags)
    summary = json.loads(output)
    assert (code, summary["rows"], round(summary["loss"], 3)) == (0, 10_000, 0.474)
    assert round(summary["auc"], 3) == 0.711
    assert summary["nonzero"] == pytest.approx(4_100, rel=0.025)  # Collisions add a few.


@pytest.mark.parametrize(
    ("flags", "optimizer", "options"),
    [
        ("", ox.ftrl(0.1), {}),
        ("--beta 0.5 --l1 0.2 --l2 3 --learning-rate 2", ox.ftrl(2, beta=0.5, l1=0.2, l2=3), {}),
        ("--optimizer rda --rho 0.1 --no-intercept", ox.rda(0.1, rho=0.1), {"intercept": False}),
        ("--optimizer fobos --l1 0.01 --loss hinge", ox.fobos(0.1, l1=0.01), {"loss": "hinge"}),
        ("--optimizer truncated_gradient", ox.truncated_gradient(0.1, 0), {}),
        (
            "--optimizer simple_truncation --threshold 0.1 --every 4",
            ox.simple_truncation(0.1, 0.1, every=4),
            {},
        ),
        ("--optimizer adagrad --batch-size 8", ox.adagrad(0.1), {"batch_size": 8}),
        ("--optimizer sgd --loss squared", ox.sgd(0.1), {"loss": "squared"}),
    ],
)
def test_flags_reach_the_library(command, flags, optimizer, options):
    columns = ["--ignore", "id", "--numeric", "3", "--weight", "w", "--bits", 8, "--json"]
    summary = json.loads(command("train", "log.csv", "log.csv", *columns, *flags.split())[1])
    features = ox.io.Features(ignore="id", numeric="price", weight="w", bits=8)
    trained = ox.io.train(["log.csv"] * 2, optimizer, features, **options)
    for name in ("rows", "loss", "auc", "nonzero"):
        assert summary[name] == getattr(trained, name)


def test_separator_quoting_and_a_column_without_a_header(command, tmp_path):
    (tmp_path / "odd.csv").write_text('\tlabel\tq\n0\t1\t"a\n1\t0\tb"\n')
    flags = ["--separator", "\\t", "--no-quoting", "--ignore", "", "--json"]
    summary = json.loads(command("train", "odd.csv", *flags)[1])
    assert (summary["rows"], summary["nonzero"]) == (2, 2)


def test_the_summary_is_readable(command):
    code, output = command("train", "log.csv", "--l1", 1e6, "--no-intercept", "--ignore", "id,w")
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert code == 0
    assert lines[:6] == [
        "rows 60",
        "taken as numeric price",
        f"progressive loss {math.log(2):.6f}",
        f"a constant's {math.log(3) - 2 / 3 * math.log(2):.6f}",
        "AUC 0.5000",
        "non-zero weights 0 of 1,048,576",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train missing.csv", "missing.csv: No such file"),
        ("train .", "is a folder"),
        ("train log.csv --l1 -1", "l1 must be"),
        ("train log.csv --l1 nan", "l1 must be"),
        ("train log.csv --l1 much", "--l1"),
        ("train log.csv --learning-rate 0", "learning_rate must be"),
        ("train log.csv --learning-rate 1e39", "learning_rate"),
        ("train log.csv --bits 0", "bits must be"),
        ("train log.csv --bits 99999999999999999999999", "bits must be"),
        ("train log.csv --batch-size 0", "batch_size must be"),
        ("train log.csv --optimizer sgd --l1 1", "sgd has no --l1"),
        ("train log.csv --optimizer simple_truncation", "needs --threshold"),
        ("train log.csv --optimizer adam", "--optimizer"),
        ("train log.csv --label site", "log.csv, line 2 has the label 's0', and there are more"),
        ("train log.csv --label id", "log.csv, line 4 has the label 2"),
        ("train log.csv --no-header", "Give --label"),
        ("train log.csv --format libsvm", "log.csv, line 1"),
        ("train log.csv --l1 1,", "--l1 takes a number"),
        ("train log.csv --l1 1,-1", "l1 must be"),
        ("train log.csv --every 1.5", "--every takes an integer"),
        ("train log.csv --seed 1", "needs --shuffle"),
        ("train log.csv --shuffle --seed -1", "seed must be"),
        ("train log.csv --category price --numeric price", "both numeric and category"),
        ("train log.csv --category cost", "category names the column 'cost'"),
        ("train log.csv --passes 0", "passes must be"),
        ("train log.csv --cross site", "two columns or more"),
        ("train log.csv --holdout missing.csv", "missing.csv: No such file"),
        ("train log.csv --save missing/model", "missing/model: cannot write"),
        ("train log.csv --l1 1,2 --resume model", "cannot sweep"),
        ("train -", "Standard input has no extension"),
        ("train - --format csv --passes 2", "standard input can be read only once"),
        ("predict log.csv log.csv", "log.csv is not an optax-ext model"),
        ("inspect missing", "missing: No such file"),
        ("inspect .", "Is a directory"),
        ("demo --plot missing/plot.png", "does not exist"),
        ("demo --plot plot.docx", "--plot"),
    ],
)
def test_a_mistake_is_one_message_and_a_failure(command, arguments, message):
    code, output = command(*arguments.split())
    assert code not in (0, None)
    assert message in f"{code}{output}"


def test_the_version_is_printed(command):
    assert command("--version") == (0, f"optax-ext {ox.__version__}\n")


@pytest.mark.slow
@pytest.mark.usefixtures("optimised_compilation")
def test_the_demo_prints_five_methods_and_saves_a_plot(command, monkeypatch):
    """On the corners of each method's grid. `.ci/run` runs the whole demo."""
    for size in ("_NUM_RATES", "_NUM_PENALTIES"):
        monkeypatch.setattr(f"optax_ext._src.demo.run.{size}", 2)
    code, output = command("demo")
    assert code == 0
    assert "327,346 flights" in output
    assert "0.5478" in output
    for method in ["simple truncation", "truncated gradient", "FOBOS", "RDA", "FTRL"]:
        (line,) = [line for line in output.splitlines() if line.startswith(method)]
        assert 0.4 < float(line.removeprefix(method).split()[0]) < 0.47
    assert matplotlib.image.imread("optax-ext-demo.png").std() > 0.05


def without(module, *arguments):
    script = (
        f"import sys; sys.modules[{module!r}] = None; from optax_ext._src.cli import main; main()"
    )
    return subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )


def test_help_does_not_import_jax():
    result = without("jax", "train", "--help")
    assert result.returncode == 0
    assert "--no-header" in result.stdout


@pytest.mark.parametrize(
    ("module", "arguments", "extra"),
    [
        ("typer", [], "data"),
        slow("polars", ["train", "x.csv"], "data"),
        ("matplotlib", ["demo"], "demo"),
    ],
)
def test_a_missing_extra_is_named(module, arguments, extra):
    result = without(module, *arguments)
    assert result.returncode == 1
    assert f'pip install ".[{extra}]"' in result.stderr
    assert "Traceback" not in result.stderr
