"""Whole problems in one call."""
