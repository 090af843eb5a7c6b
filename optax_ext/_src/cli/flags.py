"""The flags that subcommands share, and lists in a flag."""

import enum
from typing import Annotated, Any

import typer


class Format(enum.StrEnum):
    CSV = "csv"
    TSV = "tsv"
    PARQUET = "parquet"
    LIBSVM = "libsvm"
    VW = "vw"


def option(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


def switch(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


# Paths stay text, as `Path` would drop the slash that makes one a folder.
Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Plain or .gz; - is stdin.")]
ModelPath = Annotated[str, typer.Argument(metavar="MODEL", help="From train --save.")]
FormatFlag = Annotated[Format | None, option("By default, from each file's extension.")]
Separator = Annotated[str | None, option("Between cells, such as ; or \\t.", "CHAR")]
NoQuoting = Annotated[bool, switch("--no-quoting", "Quotes are text.")]
AsJson = Annotated[bool, switch("--json", "Print one JSON object.")]


def dialect(format: Format | None, separator: str | None, no_quoting: bool) -> dict[str, Any]:
    separator = {"\\t": "\t", "\\x01": "\x01"}.get(separator or "", separator)
    return {"format": format and str(format), "separator": separator, "quoting": not no_quoting}


def columns(lists: list[str] | None) -> list[str] | None:
    """An empty argument names the columns with no header. A stray comma names nothing."""
    if not lists:
        return None
    return [name for names in lists for name in names.split(",") if name.strip() or not names]
