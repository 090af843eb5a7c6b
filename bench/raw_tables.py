"""Held-out loss on raw tables, beside Vowpal Wabbit and a constant. Nothing is tuned or scaled.

python bench/raw_tables.py
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import real_tables
import tables
import vowpalwabbit
from timing import print_setup

import optax_ext as ox


def mean_loss(loss, margins, y):
    return (
        np.logaddexp(0, (1 - 2 * y) * margins) if loss == "logistic" else (margins - y) ** 2 / 2
    ).mean()


def vowpal_wabbit(train, test, loss, numeric):
    """Its default update, one pass. It gets numbers for the columns that we take as numbers."""

    def lines(frame):
        label = pl.col("label").cast(float)
        words = (
            pl.lit(f"f{at}{':' if name in numeric else '='}") + pl.col(name).cast(str)
            for at, name in enumerate(frame.columns)
            if name != "label"
        )
        head = 2 * label - 1 if loss == "logistic" else label
        line = pl.concat_str(head, pl.lit("|"), *words, separator=" ", ignore_nulls=True)
        return frame.select(line).to_series()

    workspace = vowpalwabbit.Workspace(loss_function=loss, quiet=True)
    for line in lines(train):
        workspace.learn(line)
    return np.array([workspace.predict(line) for line in lines(test)])


def compare(table, folder):
    cut = len(table.frame) * 4 // 5
    train, test = table.frame[:cut], table.frame[cut:]
    train.write_csv(folder / "train.csv")
    test.write_csv(folder / "test.csv")
    features = ox.io.Features(numeric=table.numeric)
    model = ox.io.train(folder / "train.csv", features=features, loss=table.loss)
    numeric, mean = model.settings["numeric"], train["label"].cast(float).mean()
    margins = [
        ox.io.predict(model, folder / "test.csv", margins=True),
        vowpal_wabbit(train, test, table.loss, numeric),
        np.log(mean / (1 - mean)) if table.loss == "logistic" else mean,
    ]
    y = test["label"].cast(float).to_numpy()
    ours, peer, constant = (float(mean_loss(table.loss, one, y)) for one in margins)
    options = {"loss": table.loss, "batch_size": 256, "holdout": folder / "test.csv"}
    batched = ox.io.train(folder / "train.csv", features=features, **options).holdout.loss
    return [table.loss, len(table.frame), len(numeric), ours, peer, constant, batched]


def main():
    print_setup("vowpalwabbit")
    with tempfile.TemporaryDirectory() as folder:
        rows = {name: compare(table, Path(folder)) for name, table in real_tables.load().items()}
    header = [
        "Table",
        "Loss",
        "Rows",
        "Numeric",
        "Ours",
        "Vowpal Wabbit",
        "Constant",
        "Batches of 256",
    ]
    tables.show("raw-tables", header, rows)


if __name__ == "__main__":
    main()
