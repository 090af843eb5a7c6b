"""Files and frames to `SparseRows`, and training on them."""
