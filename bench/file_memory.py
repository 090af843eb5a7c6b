"""Peak memory of `optax-ext train` at ten times the rows, in each compression and encoding.

python bench/file_memory.py [--rows N]
"""

import argparse
import codecs
import tempfile
from pathlib import Path

import polars as pl
import synthetic
import tables
from file_training import OURS, run
from timing import print_setup
from xopen import xopen

# The suffix and the encoding.
FILES = {
    "UTF-8": ("", "utf-8"),
    "UTF-16": ("", "utf-16"),
    "Windows-1252": ("", "cp1252"),
    "gzip": (".gz", "utf-8"),
    "bzip2": (".bz2", "utf-8"),
    "xz": (".xz", "utf-8"),
    "zstd": (".zst", "utf-8"),
    "zstd, UTF-16": (".zst", "utf-16"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    arguments = parser.parse_args()
    print_setup("polars", "xopen")
    table = synthetic.Clicks(2**20).table(arguments.rows).with_columns(city=pl.lit("Zürich"))
    header, body = table.write_csv().split("\n", 1)
    rows, losses = {}, set()
    with tempfile.TemporaryDirectory() as name:
        for kind, (suffix, encoding) in FILES.items():
            path = Path(name) / f"log.csv{suffix}"
            results = []
            for times in (1, 1, 10):  # The first run fills the compilation cache.
                with xopen(path, "wb", compresslevel=1) as file:
                    file.writelines(codecs.iterencode([header + "\n", *[body] * times], encoding))
                results.append(run(name, [*OURS, path]))
            path.unlink()
            _, (_, small, _), (seconds, large, loss) = results
            losses.add(loss)
            rows[kind] = [seconds, round(large), large / small]
    assert max(losses) - min(losses) < 1e-12, losses
    tables.show("file-memory", ["File", "Seconds", "Peak, MB", "Growth"], rows)


if __name__ == "__main__":
    main()
