"""`optax-ext train` beside Vowpal Wabbit, as whole processes, from text to a saved model.

python bench/file_training.py [--rows N] [--rounds N]

It writes about 900 bytes for each row to the temporary folder.
"""

import argparse
import gzip
import json
import os
import re
import shutil
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import synthetic
import tables
from timing import print_setup

OURS = [str(Path(sys.executable).with_name("optax-ext")), "train", "--json", "--save", "model"]
TABLE = ["--no-header", "--label", "0"]
ONE = ["--l1", "1", "--l2", "1"]
SIXTEEN = ["--l1", "0.1,1,10,100", "--learning-rate", "0.03,0.1,0.3,1", "--l2", "1"]
VW = [
    *[sys.executable, "-m", "vowpalwabbit", "-d", "large.vw", "-f", "vw.model", "-b", "20", *ONE],
    *["--ftrl", "--ftrl_alpha", "0.1", "--ftrl_beta", "1", "--loss_function", "logistic"],
]
# A child's peak starts from its parent's size, so the command is started by a small process.
MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print("peak", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write(folder, name, num_rows):
    """The same rows in each format. Vowpal Wabbit's has the shortest names that tell them apart."""
    clicks = synthetic.Clicks(2**20)
    words = (pl.lit(string.ascii_letters[at]) + pl.col(str(at)) for at in range(39))
    line = pl.concat_str(
        pl.col("label") * 2 - 1, pl.lit("|"), *words, separator=" ", ignore_nulls=True
    )
    tsv = folder / f"{name}.tsv"
    with tsv.open("wb") as table, (folder / f"{name}.vw").open("wb") as vw:
        for start in range(0, num_rows, 250_000):
            frame = clicks.table(min(250_000, num_rows - start))
            frame.write_csv(table, separator="\t", include_header=False)
            frame.select(line).write_csv(vw, include_header=False, quote_style="never")
    scan = pl.scan_csv(tsv, separator="\t", has_header=False, infer_schema=False)
    scan.sink_parquet(folder / f"{name}.parquet")
    with tsv.open("rb") as plain, gzip.open(folder / f"{name}.tsv.gz", "wb", 1) as packed:
        shutil.copyfileobj(plain, packed)


def run(folder, command, piped=None):
    """`(seconds, peak megabytes, progressive loss)`."""
    start = time.perf_counter()
    feeder = piped and subprocess.Popen(["cat", piped], cwd=folder, stdout=subprocess.PIPE)
    output = subprocess.check_output(
        [sys.executable, "-S", "-c", MEASURING, *command],
        cwd=folder,
        stdin=feeder and feeder.stdout,
        stderr=subprocess.STDOUT,
        text=True,
    )
    seconds = time.perf_counter() - start
    if feeder:
        feeder.wait()
    peak = int(re.search(r"^peak (\d+)", output, re.MULTILINE)[1]) / 1024
    if "vowpalwabbit" in command:
        return seconds, peak, float(re.search(r"average loss = (\S+)", output)[1])
    return seconds, peak, json.loads(re.search(r"^\{.*", output, re.MULTILINE)[0])["loss"]


def ours(name):
    return {
        "TSV": ([*OURS, f"{name}.tsv", *TABLE, *ONE],),
        "TSV, gzip": ([*OURS, f"{name}.tsv.gz", *TABLE, *ONE],),
        "TSV, pipe": ([*OURS, "-", "--format", "tsv", *TABLE, *ONE], f"{name}.tsv"),
        "Parquet": ([*OURS, f"{name}.parquet", *TABLE, *ONE],),
        "Vowpal Wabbit's text": ([*OURS, f"{name}.vw", *ONE],),
        "TSV, 16 settings": ([*OURS, f"{name}.tsv", *TABLE, *SIXTEEN],),
    }


def later_passes(folder, rounds, extra=3):
    """The seconds of one more pass, ours and then Vowpal Wabbit's from its cache."""
    cached = [*VW, "--cache_file", "vw.cache", "--holdout_off"]
    run(folder, cached)
    medians = []
    for command in (ours("large")["TSV"][0], cached):
        few, many = ([*command, "--passes", str(passes)] for passes in (2, 2 + extra))
        times = [run(folder, many)[0] - run(folder, few)[0] for _ in range(rounds)]
        medians.append(np.median(times) / extra)
    return medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_setup("polars", "vowpalwabbit")
    first_run = ["env", "JAX_ENABLE_COMPILATION_CACHE=false", *ours("large")["TSV"][0]]
    contenders = {"Vowpal Wabbit itself": (VW,), "TSV, compiling": (first_run,), **ours("large")}
    contenders["start-up"] = ours("tiny")["TSV"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, "large", arguments.rows)
        write(folder, "small", arguments.rows // 10)
        write(folder, "tiny", 10)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "cache")
        # As after `pip install`. Without bytecode, importing JAX takes seconds more.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        for contender in ours("small").values():
            run(folder, *contender)
        results = {name: [] for name in contenders}
        for _ in range(arguments.rounds):
            for name, contender in contenders.items():
                results[name].append(run(folder, *contender))
        small = {name: run(folder, *contender)[1] for name, contender in ours("small").items()}
        later, peer_later = later_passes(folder, arguments.rounds)

    start_up = min(results.pop("start-up"))[0]
    peer_seconds, _, peer_losses = np.array(results["Vowpal Wabbit itself"]).T
    speeds, rows = {}, {}
    for name, runs in results.items():
        seconds, peaks, losses = np.array(runs).T
        if "16" not in name:
            np.testing.assert_allclose(losses, peer_losses, atol=5e-4, err_msg=name)
            speeds[name] = np.median(peer_seconds) / np.median(seconds)
        growth = peaks.max() / small[name] if name in small else None
        rows[name] = [seconds.min(), np.median(seconds), round(peaks.max()), growth]
    rows["a later pass"] = [None, later, None, None]
    rows["a later pass of Vowpal Wabbit's"] = [None, peer_later, None, None]
    rows["TSV, ten rows"] = [start_up, None, None, None]
    print(f"{arguments.rows:,} synthetic rows, with a loss of {peer_losses[0]:.5f}.\n")
    tables.show("files", ["Run", "Best, s", "Median, s", "Peak, MB", "Growth"], rows)
    for name in ("TSV", "TSV, gzip", "Vowpal Wabbit's text"):
        tables.speed_up(f"file to model, {name}", "Vowpal Wabbit", speeds[name])
    tables.speed_up("a later pass over a file", "Vowpal Wabbit", peer_later / later)


if __name__ == "__main__":
    main()
