"""Loops that run any optimizer."""
