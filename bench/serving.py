"""The light scorer's start and its time for one row, beside `ox.io.predict` and Vowpal Wabbit.

python bench/serving.py
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import tables
import vowpalwabbit
from timing import print_setup

import optax_ext as ox

NUM_ROWS = 200_000
ROUNDS = 7
STARTS = {
    "`Scorer`": "from optax_ext.scoring import Scorer; Scorer('export').predict({row})",
    "`ox.io.predict`": (
        "import polars, optax_ext as ox; ox.io.predict('model', polars.DataFrame([{row}]))"
    ),
    "Vowpal Wabbit": "import vowpalwabbit as v; v.Workspace('--quiet -t -i vw').predict({line!r})",
}


def requests():
    """Thirty categories, eight numbers and two counts: forty features."""
    random = np.random.default_rng(0)
    columns = {f"c{at}": [f"{v:08x}" for v in random.zipf(1.2, NUM_ROWS)] for at in range(30)}
    columns |= {f"x{at}": random.lognormal(size=NUM_ROWS) for at in range(8)}
    columns |= {f"n{at}": random.geometric(0.05, NUM_ROWS) for at in range(2)}
    return pl.DataFrame(columns), random.random(NUM_ROWS) < 1 / (1 + columns["x0"])


def line_of(row):
    return "| " + " ".join(f"{k}{':' if k[0] == 'x' else '='}{v}" for k, v in row.items())


def best(run, times=1):
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        run()
        seconds.append((time.perf_counter() - start) / times)
    return min(seconds)


def main():
    print_setup("vowpalwabbit")
    frame, labels = requests()
    rows = json.loads(frame[:2000].write_json())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        features = ox.io.Features(bucket=["n0", "n1"])
        model = ox.io.train(frame.with_columns(label=labels), None, features, save=folder / "model")
        print(f"{ox.io.export(model, folder / 'export'):,} non-zero weights.\n")
        peer = vowpalwabbit.Workspace("--quiet -b 20 --ftrl --loss_function logistic")
        for label, row in zip(labels, frame.iter_rows(named=True), strict=True):
            peer.learn(f"{2 * label - 1} {line_of(row)}")
        peer.save(folder / "vw")
        scorer = ox.scoring.Scorer(folder / "export")
        expected = ox.io.predict(model, frame[: len(rows)])
        np.testing.assert_allclose(scorer.predict(rows), expected, atol=1e-6)
        each = {
            "`Scorer`": best(lambda: [scorer.predict(row) for row in rows], len(rows)),
            "`ox.io.predict`": best(lambda: ox.io.predict(model, pl.DataFrame(rows[:1]))),
            "Vowpal Wabbit": best(lambda: [peer.predict(line_of(row)) for row in rows], len(rows)),
        }
        found = {}
        for contender, script in STARTS.items():
            command = [sys.executable, "-c", script.format(row=rows[0], line=line_of(rows[0]))]
            start = best(lambda command=command: subprocess.run(command, cwd=folder, check=True))
            found[contender] = [start, 1e6 * each[contender]]
    tables.show("serving", ["Scorer", "Process to first score, s", "One row, µs"], found)


if __name__ == "__main__":
    main()
