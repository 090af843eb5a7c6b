"""Synthetic streams of any length, shaped like the public samples in `OPTAX_EXT_DATA`."""

import gzip
import os
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse
from scipy.special import expit
from sklearn.datasets import load_svmlight_file

DATA = Path(os.environ.get("OPTAX_EXT_DATA", Path(__file__).parents[2] / "shared" / "data"))


class Clicks:
    """Rows of 39 categories, each drawn on its own from a column of the Criteo sample.

    An empty cell counts as a category. Labels come from a planted logistic model.
    """

    def __init__(self, num_features, seed=0):
        with gzip.open(DATA / "clicks" / "criteo_train_10k.tsv.gz", "rt") as file:
            cells = np.array([line.rstrip("\n").split("\t")[1:] for line in file])
        named = np.char.add(np.arange(cells.shape[1]).astype(str), np.char.add("=", cells))
        names, categories = np.unique(named, return_inverse=True)
        self.texts = np.char.partition(names, "=")[:, 2]
        self.categories, self.random = categories.reshape(cells.shape), np.random.default_rng(seed)
        self.planted = self.random.normal(0, 0.25, len(names))
        self.bias = -1.5 - self.planted[self.categories].sum(axis=1).mean()
        # Without collisions, so that every table size and every peer sees the same problem.
        places = np.random.default_rng(seed + 1).permutation(num_features)
        self.slots = places[: len(names)].astype(np.int32)

    def draw(self, num_rows):
        """`(indices, y)`, of shapes `(num_rows, 39)` and `(num_rows,)`."""
        drawn, y = self._categories(num_rows)
        return self.slots[drawn], y

    def table(self, num_rows):
        """A Polars frame like the sample's: the label, then 39 columns of text or nulls."""
        drawn, y = self._categories(num_rows)
        texts = pl.Series(self.texts).replace("", None)
        columns = {str(at): texts.gather(column) for at, column in enumerate(drawn.T)}
        return pl.DataFrame({"label": y.astype(np.int8), **columns})

    def _categories(self, num_rows):
        size, width = self.categories.shape
        drawn = self.categories[self.random.integers(size, size=(num_rows, width)), range(width)]
        chance = expit(self.planted[drawn].sum(axis=1) + self.bias)
        return drawn, (self.random.random(num_rows) < chance).astype(np.float32)


def documents(num_rows, num_features, seed=0):
    """`(x, y)`: RCV1 documents drawn with replacement, their words spread over the table."""
    random = np.random.default_rng(seed)
    x, y = load_svmlight_file(str(DATA / "libsvm" / "rcv1_1000.libsvm.gz"), dtype=np.float32)
    slots = random.permutation(num_features).astype(np.int32)
    x = scipy.sparse.csr_array((x.data, slots[x.indices], x.indptr), (len(y), num_features))
    drawn = random.integers(len(y), size=num_rows)
    return x[drawn], (y[drawn] > 0).astype(np.float32)
