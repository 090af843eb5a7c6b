"""The subcommands and their flags. JAX loads only once one of them runs."""

import enum
import functools
import gc
import os
import platform
import re
import signal
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import platformdirs
import typer

import optax_ext as ox
from optax_ext._src.cli import optimizers, reports

# Flags that are passed on under the same names.
_COLUMN_LISTS = ("ignore", "numeric", "bucket", "text", "category", "cross")
_FEATURES = ("label", "weight", *_COLUMN_LISTS, "bits", "positive")
_MODEL_SETTINGS = ("optimizer", *_FEATURES, "loss", "batch_size")
_RUN_OPTIONS = ("passes", "shuffle", "seed", "holdout", "save", "save_every", "predictions")

Loss = enum.StrEnum("Loss", ["logistic", "squared", "hinge", "poisson"])
Format = enum.StrEnum("Format", ["csv", "tsv", "parquet", "libsvm", "vw"])


def option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


# Paths stay text, as `Path` would drop the slash that makes one a folder.
Files = Annotated[
    list[str], typer.Argument(metavar="FILE...", help="May be compressed; - is stdin.")
]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="From train --save.")]
FormatFlag = Annotated[Format | None, option("By default, from each file's extension.")]
Separator = Annotated[str | None, option("Between cells, such as ; or \\t.", "CHAR")]
Quoting = Annotated[bool | None, switch("--quoting/--no-quoting", "Whether quotes enclose cells.")]
Encoding = Annotated[str | None, option("If not UTF-8, UTF-16 or Windows-1252.", "NAME")]
AsJson = Annotated[bool, switch("--json", "Print one JSON object.")]


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"optax-ext {ox.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version)
    ] = False,
) -> None:
    """Sparse online learning from files."""


# A setting's default is None, so that one which contradicts a resumed model can be told.
@app.command()
def train(
    context: typer.Context,
    files: Files,
    format: FormatFlag = None,
    label: Annotated[str | None, option("By default, the column called label.", "COL")] = None,
    positive: Annotated[str | None, option("The label of the positive class.", "VALUE")] = None,
    weight: Annotated[str | None, option("A column of row weights.", "COL")] = None,
    no_header: Annotated[bool, switch("--no-header", "The first line is data.")] = False,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    ignore: Annotated[list[str] | None, option("Columns or namespaces to drop.", "COLS")] = None,
    numeric: Annotated[list[str] | None, option("Columns that are numbers.", "COLS")] = None,
    bucket: Annotated[list[str] | None, option("Counts, binned by powers of 2.", "COLS")] = None,
    text: Annotated[list[str] | None, option("Free text, taken as its words.", "COLS")] = None,
    category: Annotated[list[str] | None, option("Fractions that are not numbers.", "COLS")] = None,
    cross: Annotated[list[str] | None, option("Columns or namespaces to cross.", "A:B")] = None,
    bits: Annotated[int | None, option("Hash into 2**N weights: 1 to 30. Default 20.", "N")] = None,
    loss: Annotated[Loss | None, option("Default logistic, for two classes or rates.")] = None,
    no_intercept: Annotated[bool, switch("--no-intercept", "Learn none.")] = False,
    no_normalize: Annotated[bool, switch("--no-normalize", "Learn from raw values.")] = False,
    optimizer: Annotated[optimizers.Method | None, option("Default ftrl.")] = None,
    learning_rate: Annotated[str | None, option("Default 0.1; ftrl on text, 0.2.", "X")] = None,
    beta: Annotated[str | None, option("Damps the first steps of ftrl. Default 1.", "X")] = None,
    l1: Annotated[str | None, option("For the whole stream in ftrl, else for a step.", "X")] = None,
    l2: Annotated[str | None, option("Likewise. Both are 0 by default.", "X")] = None,
    threshold: Annotated[str | None, option("The largest weight that is truncated.", "X")] = None,
    every: Annotated[str | None, option("Steps between truncations. Default 1.", "N")] = None,
    rho: Annotated[str | None, option("Extra early L1 in rda. Default 0.", "X")] = None,
    batch_size: Annotated[int | None, option("Rows in a step. Default 1.", "N")] = None,
    passes: Annotated[int, option("Times to go over the files.", "N")] = 1,
    shuffle: Annotated[bool, switch("--shuffle", "Take the rows in a random order.")] = False,
    seed: Annotated[int, option("Of that order.", "N")] = 0,
    holdout: Annotated[list[str] | None, option("Score passes, and keep the best.", "FILE")] = None,
    save: Annotated[str | None, option("Save the model, or a sweep's best.", "MODEL")] = None,
    save_every: Annotated[int | None, option("Also save every so many rows.", "ROWS")] = None,
    resume: Annotated[str | None, option("Go on from this, with its settings.", "MODEL")] = None,
    predictions: Annotated[str | None, option("Write progressive predictions.", "FILE")] = None,
    as_json: AsJson = False,
) -> None:
    """Train a linear model, and report how well it predicted each next row.

    A column is named by its header or by its position from 0, and COLS is a comma-separated list,
    in which 1..13 is a range of positions. A column with fractional values is a number, in any
    units, and the others are categories. --numeric, --bucket, --text and --category say otherwise.

    A list in any flag from --learning-rate to --rho, as in --l1 0.1,1,10, trains every combination
    in one pass. With --resume, those flags retune the model.
    """
    given = {name: value for name, value in context.params.items() if value not in (None, (), [])}
    given |= {name: _columns(given[name]) for name in _COLUMN_LISTS if name in given}
    given |= {name: str(value) for name, value in given.items() if isinstance(value, enum.Enum)}
    numbers = optimizers.parse_numbers(given)
    grid = optimizers.sweep_grid(numbers)
    settings = {name: given[name] for name in _MODEL_SETTINGS if name in given}
    switches = {"header": no_header, "intercept": no_intercept, "normalize": no_normalize}
    settings |= {name: False for name, is_off in switches.items() if is_off}
    options = {name: given[name] for name in _RUN_OPTIONS if name in given}
    options |= _reading_options(format, separator, quoting, encoding)
    _load_library()
    if resume is None:
        method = optimizers.build(settings.pop("optimizer", "ftrl"), numbers, grid, "text" in given)
        features = ox.io.Features(**{n: settings.pop(n) for n in _FEATURES if n in settings})
        num_models = len(grid) or None
        trained = ox.io.train(files, method, features, num_models=num_models, **settings, **options)
    else:
        if grid:
            raise ValueError(
                "A resumed model has one value of each setting, so --resume cannot sweep."
            )
        options["category"] = settings.pop("category", ())
        if settings:
            ox.io.load(resume).check_settings(**settings)
        options |= {name: values[0] for name, values in numbers.items()}
        trained = ox.io.resume(resume, files, **options)
    summary = reports.summary_of(trained, passes, grid)
    size = trained.features.num_features
    report = reports.as_json(summary) if as_json else reports.training(summary, grid, size)
    print(report, file=sys.stderr if _is_stdout(predictions) else sys.stdout, flush=True)


@app.command()
def predict(
    model: ModelPath,
    files: Files,
    predictions: Annotated[str, option("Where to write them; - is stdout.", "FILE")] = "-",
    margins: Annotated[bool, switch("--margins", "Print the margins themselves.")] = False,
    tags: Annotated[bool, switch("--tags", "Add each Vowpal Wabbit row's tag.")] = False,
    id: Annotated[list[str] | None, option("Write CSV, with these columns first.", "COLS")] = None,
    format: FormatFlag = None,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
) -> None:
    """Print one prediction a line.

    That is a probability for the logistic loss, a mean count for poisson, and else the margin.
    """
    _load_library()
    reading = _reading_options(format, separator, quoting, encoding)
    reading["progress"] &= not _is_stdout(predictions)
    ids = _columns(id or [])
    ox.io.predict(model, files, output=predictions, margins=margins, tags=tags, id=ids, **reading)


@app.command()
def evaluate(
    model: ModelPath,
    files: Files,
    format: FormatFlag = None,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Report a model's loss and AUC on labelled rows."""
    _load_library()
    summary = ox.io.evaluate(
        model, files, **_reading_options(format, separator, quoting, encoding)
    )._asdict()
    print(reports.as_json(summary) if as_json else reports.evaluation(summary), flush=True)


@app.command()
def inspect(
    model: ModelPath,
    files: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE]...", help="Data to look names up in.")
    ] = None,
    top: Annotated[int, option("How many weights to list.", "N")] = 20,
    format: FormatFlag = None,
    separator: Separator = None,
    quoting: Quoting = None,
    encoding: Encoding = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's settings, sparsity and heaviest features."""
    _load_library()
    reading = _reading_options(format, separator, quoting, encoding)
    report = ox.io.inspect(model, files or None, top=top, **reading)
    text = reports.as_json(report) if as_json else reports.inspection(report, bool(files))
    print(text, flush=True)


@app.command()
def export(
    model: ModelPath,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Where to write it.")],
) -> None:
    """Write a model's non-zero weights for optax_ext.scoring.Scorer, which needs no JAX."""
    _load_library()
    print(f"Exported {ox.io.export(model, file):,} non-zero weights.", flush=True)


@app.command()
def demo(
    plot: Annotated[Path, option("Where to save the plot.", "FILE")] = Path("optax-ext-demo.png"),
) -> None:
    """Predict late flights with five L1 methods, and plot loss against non-zero weights."""
    from optax_ext._src.demo.run import run

    run(plot)


def _reading_options(
    format: Format | None, separator: str | None, quoting: bool | None, encoding: str | None
) -> dict[str, Any]:
    """Returns the arguments that every function of `ox.io` takes for reading files."""
    separator = {"\\t": "\t", "\\x01": "\x01"}.get(separator or "", separator)
    given = {"format": format and str(format), "separator": separator, "quoting": quoting}
    given["encoding"] = encoding
    given["progress"] = sys.stderr is not None and sys.stderr.isatty()
    return {name: value for name, value in given.items() if value is not None}


def _is_stdout(path: str | None) -> bool:
    return path in ("-", "/dev/stdout")


def _columns(lists: list[str]) -> list[str]:
    """Returns the listed columns. An empty argument names those with no header."""
    given = [name for names in lists for name in names.split(",") if name.strip() or not names]
    return [column for name in given for column in _expand_range(name)]


def _expand_range(name: str) -> list[str]:
    """Expands `1..13` to those positions. A dash would clash with headers such as `18-25`."""
    ends = re.fullmatch(r"([0-9]{1,6})\.\.([0-9]{1,6})", name.strip())
    positions = range(int(ends[1]), int(ends[2]) + 1) if ends else ()
    return list(map(str, positions)) or [name]


@functools.cache
def _load_library() -> None:
    """Imports JAX and Polars, once a subcommand needs them."""
    # Blocks are parsed side by side already, and the learner needs a core.
    os.environ.setdefault("POLARS_MAX_THREADS", str(max((os.cpu_count() or 1) // 2, 1)))
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin when it loads.
    # Modules live as long as the process, and searching them for garbage takes half a second.
    gc.disable()
    try:
        ox.io.train  # noqa: B018
    finally:
        gc.freeze()
        gc.enable()
    # Undoes Polars' handler, under which a wait for a pipe outlasts Ctrl-C.
    signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))
    _enable_compilation_cache()


def _enable_compilation_cache() -> None:
    """Spares later runs a second. `JAX_ENABLE_COMPILATION_CACHE=false` turns it off."""
    import jax

    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        # For each machine, since a home folder may be shared by different processors.
        folder = platformdirs.user_cache_path("optax-ext") / platform.node()
        jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # Without the cache a run is only slower.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
