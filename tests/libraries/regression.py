"""A linear regression, whose answers under a penalty, a bound or a constraint are known."""

import numpy as np
import scipy.optimize

_random = np.random.default_rng(0)
X = _random.normal(size=(24, 3)).astype(np.float32)
Y = (X @ [1.0, -2.0, 0.5] + 1 + 0.1 * _random.normal(size=24)).astype(np.float32)
DESIGN = np.c_[X, np.ones(24)]  # The bias comes last.
GRAM, MOMENTS = DESIGN.T @ DESIGN / 24, DESIGN.T @ Y / 24
BEST = np.linalg.solve(GRAM, MOMENTS)
NONNEGATIVE = scipy.optimize.lsq_linear(DESIGN, Y, ([0, 0, 0, -np.inf], np.inf), "bvls").x


def error(predictions):
    return ((predictions.ravel() - Y) ** 2).mean() / 2


def with_a_mean_prediction_of_zero():
    """The weights and the multiplier, from the KKT equations."""
    row = DESIGN.mean(axis=0)
    found = np.linalg.solve(np.block([[GRAM, row[:, None]], [row, 0]]), np.r_[MOMENTS, 0])
    return found[:4], found[4]


def ridge_slope(l2):
    """Of the error at the ridge solution, as `l2 ‖w‖² / 2` grows."""
    matrix = GRAM + l2 * np.eye(4)
    w = np.linalg.solve(matrix, MOMENTS)
    return -(GRAM @ w - MOMENTS) @ np.linalg.solve(matrix, w)
