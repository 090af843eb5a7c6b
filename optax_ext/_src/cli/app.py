"""The subcommands and their flags. JAX loads only once one of them runs."""

import enum
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import optax_ext as ox
from optax_ext._src.cli import optimizers

app = typer.Typer(
    help="Sparse online learning from files.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class Format(enum.StrEnum):
    CSV = "csv"
    TSV = "tsv"
    LIBSVM = "libsvm"


class Loss(enum.StrEnum):
    LOGISTIC = "logistic"
    SQUARED = "squared"
    HINGE = "hinge"
    POISSON = "poisson"


def _option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def _columns(lists: list[str] | None) -> list[str]:
    """An empty argument names the columns with no header. A stray comma names nothing."""
    return [name for names in lists or () for name in names.split(",") if name.strip() or not names]


@app.command()
def train(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Plain or .gz.")],
    format: Annotated[Format | None, _option("By default, from each file's extension.")] = None,
    label: Annotated[str | None, _option("By default, the column called label.", "COL")] = None,
    weight: Annotated[str | None, _option("A column of row weights.", "COL")] = None,
    no_header: Annotated[bool, typer.Option("--no-header", help="The first line is data.")] = False,
    separator: Annotated[str | None, _option("Between cells, such as ; or \\t.", "CHAR")] = None,
    no_quoting: Annotated[bool, typer.Option("--no-quoting", help="Quotes are text.")] = False,
    ignore: Annotated[list[str] | None, _option("Columns to leave out.", "COLS")] = None,
    numeric: Annotated[list[str] | None, _option("Columns that are numbers.", "COLS")] = None,
    bits: Annotated[int, _option("Hash into 2**bits weights, from 1 to 30.")] = 20,
    loss: Annotated[Loss, _option("Labels of logistic and hinge: 0/1 or -1/+1.")] = Loss.LOGISTIC,
    no_intercept: Annotated[bool, typer.Option("--no-intercept", help="Learn none.")] = False,
    optimizer: Annotated[optimizers.Method, _option("The method.")] = optimizers.Method.FTRL,
    learning_rate: Annotated[float, _option("The step size.")] = 0.1,
    beta: Annotated[float | None, _option("Damps the first steps of ftrl. Default 1.")] = None,
    l1: Annotated[float | None, _option("For the whole stream in ftrl, else for a step.")] = None,
    l2: Annotated[float | None, _option("Likewise. Both are 0 by default.")] = None,
    threshold: Annotated[float | None, _option("The largest weight that is truncated.")] = None,
    every: Annotated[int | None, _option("Steps between truncations. Default 1.")] = None,
    rho: Annotated[float | None, _option("Extra early L1 in rda. Default 0.")] = None,
    batch_size: Annotated[int, _option("Rows in a step.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Train a linear model in one pass, and report how well it predicted each next row.

    A column is named by its header or by its position from 0, and COLS is a comma-separated list.
    Columns are categories unless listed under --numeric.
    """
    method = optimizers.build(
        optimizer,
        learning_rate=learning_rate,
        beta=beta,
        l1=l1,
        l2=l2,
        threshold=threshold,
        every=every,
        rho=rho,
    )
    features = ox.io.Features(
        label=label, weight=weight, ignore=_columns(ignore), numeric=_columns(numeric), bits=bits
    )
    trained = ox.io.train(
        files,
        method,
        features,
        format=format,
        header=not no_header,
        separator={"\\t": "\t", "\\x01": "\x01"}.get(separator or "", separator),
        quoting=not no_quoting,
        loss=loss,
        intercept=not no_intercept,
        batch_size=batch_size,
        progress=sys.stderr.isatty(),
    )
    summary = {
        name: getattr(trained, name) for name in ("rows", "loss", "auc", "nonzero", "seconds")
    }
    summary["rows_per_second"] = trained.rows / trained.seconds
    print(json.dumps(summary) if as_json else _described(summary, features.num_features))


def _described(summary: dict[str, Any], num_features: int) -> str:
    def shown(name: str, style: str) -> str:
        return "undefined" if summary[name] is None else format(summary[name], style)

    return (
        f"rows              {summary['rows']:,}\n"
        f"progressive loss  {shown('loss', '.6g')}\n"
        f"AUC               {shown('auc', '.4f')}\n"
        f"non-zero weights  {summary['nonzero']:,} of {num_features:,}\n"
        f"rows a second     {summary['rows_per_second']:,.0f} ({summary['seconds']:.1f} s in all)"
    )


@app.command()
def demo(
    plot: Annotated[Path, _option("Where to save the plot.", "FILE")] = Path("optax-ext-demo.png"),
) -> None:
    """Predict late flights with five L1 methods, and plot loss against non-zero weights."""
    from optax_ext._src.demo.run import run

    run(plot)
