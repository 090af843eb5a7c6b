"""Lagrange multipliers and the KKT conditions."""
