"""Scores rows with an exported model. Nothing here imports JAX or Polars."""
