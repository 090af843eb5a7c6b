"""Finds a CSV file's header below a title or notes."""

import re

import numpy as np

from optax_ext._src.io.formats.csv_records import Records
from optax_ext._src.scoring.spelling import canonical

# How far it is looked for.
_MAX_RECORDS = 100
_MAX_BYTES = 2**20


def find(block: Records, expected: set[str]) -> int:
    """Returns the index of the header, in records of which none is blank.

    It has the most of the `expected` names. The lines above it must not look like rows, since
    those would be lost. Failing that it is the first record, and a later check names the cause.
    """
    ends = block.sizes[:_MAX_RECORDS].cumsum()
    starts = (ends - block.sizes[:_MAX_RECORDS])[: ends.searchsorted(_MAX_BYTES) + 1]
    texts = [block.text[start:end].decode() for start, end in zip(starts, ends, strict=False)]
    lines = [_filled_cells(text, block.separator) for text in texts]
    scores = [(len(expected.intersection(cells)), len(cells) > 1) for cells in lines]
    header = scores.index(max(scores))  # With no name to go by, the first line of several cells.
    if not header:
        return 0
    if scores[header][0]:
        wide = [index for index in range(header) if len(lines[index]) > 1]
        end_of_notes = block.lines[header - 1] + texts[header - 1].count("\n")
        if len(wide) > 1:  # They may be a table of their own, as in concatenated files.
            are_notes = all(len(lines[i]) < len(lines[header]) and not scores[i][0] for i in wide)
        else:
            is_narrower = max(map(len, lines[:header])) < len(lines[header])
            are_notes = is_narrower or block.lines[header] > end_of_notes
    else:
        is_table = np.array_equal(block.widths[header + 1 :][:1], block.widths[header:][:1])
        are_notes = is_table and not any(
            text.startswith(block.separator) for text in texts[:header]
        )
    return header if are_notes else 0


def _filled_cells(record: str, separator: str) -> list[str]:
    cells = re.findall(rf'(?:"[^"]*"|[^{re.escape(separator)}])+', record)
    return list(filter(None, (canonical(cell.strip().strip('"')) for cell in cells)))
