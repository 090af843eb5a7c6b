"""Prints a result as Markdown. Under `all.py` it also goes into docs/performance.md."""

import os
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
WRITING = "OPTAX_EXT_BENCH_WRITES"


def _place(name):
    found = re.search(rf"(?m)^<!-- {name} -->\n\n((?:\|.*\n)*)", PAGE.read_text(encoding="utf-8"))
    if found is None:
        raise ValueError(f"{PAGE} has no line <!-- {name} --> to put this table under.")
    return found


def read(name):
    """The rows of the page's table, by their first cells."""
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]] for line in _place(name)[1].splitlines()
    ]
    return {row[0]: row[1:] for row in rows[2:]}


def _markdown(header, rows):
    lines = [header, ["---"] * len(header), *([first, *rest] for first, rest in rows.items())]
    return "".join(f"| {' | '.join(map(_cell, line))} |\n" for line in lines)


def _cell(value):
    if isinstance(value, float):
        return f"{float(f'{value:.3g}'):,g}"
    return "" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def show(name, header, rows):
    """`rows` maps a first cell to the others. On the page, rows that were not run are kept."""
    print(_markdown(header, rows), flush=True)
    if os.environ.get(WRITING):
        place, table = _place(name), _markdown(header, read(name) | rows)
        page = place.string[: place.start(1)] + table + place.string[place.end(1) :]
        PAGE.write_text(page, encoding="utf-8")


def speed_up(work, peer, ratio, limit=None):
    """A row of the overview. `limit` is the ratio if only the unavoidable part were done."""
    show("overview", ["Work", "Peer", "Speed-up", "Limit"], {work: [peer, ratio, limit]})
