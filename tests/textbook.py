"""Each method as a plain float64 NumPy loop, sharing no code with the package.

A method is a generator: it yields the weights, and is sent the gradient at them.
"""

from itertools import count

import numpy as np
from scipy.special import expit


def soft(v, amount):
    return np.sign(v) * np.maximum(np.abs(v) - amount, 0)


def rate_at(learning_rate, t):
    return float(learning_rate(t - 1)) if callable(learning_rate) else learning_rate


def sgd(w, learning_rate):
    for t in count(1):
        w = w - rate_at(learning_rate, t) * (yield w)


def momentum(w, learning_rate, decay=0.9):
    m = 0
    while True:
        m = decay * m + (yield w)
        w = w - learning_rate * m


def nesterov(w, learning_rate, decay=0.9):
    m = 0
    while True:
        g = yield w
        m = decay * m + g
        w = w - learning_rate * (g + decay * m)


def adagrad(w, learning_rate, initial_accumulator_value=0.1, eps=1e-7):
    n = initial_accumulator_value
    for t in count(1):
        g = yield w
        n = n + g**2
        w = w - rate_at(learning_rate, t) * g / np.sqrt(n + eps)


def adadelta(w, rho=0.9, eps=1e-6):
    mean_g = mean_step = 0
    while True:
        g = yield w
        mean_g = rho * mean_g + (1 - rho) * g**2
        step = -g * np.sqrt(mean_step + eps) / np.sqrt(mean_g + eps)
        mean_step = rho * mean_step + (1 - rho) * step**2
        w = w + step


def rmsprop(w, learning_rate, decay=0.9, eps=1e-8):
    n = 0
    while True:
        g = yield w
        n = decay * n + (1 - decay) * g**2
        w = w - learning_rate * g / np.sqrt(n + eps)


def adam(w, learning_rate, b1=0.9, b2=0.999, eps=1e-8):
    m = n = 0
    for t in count(1):
        g = yield w
        m, n = b1 * m + (1 - b1) * g, b2 * n + (1 - b2) * g**2
        w = w - learning_rate * m / (1 - b1**t) / (np.sqrt(n / (1 - b2**t)) + eps)


def adamax(w, learning_rate, b1=0.9, b2=0.999, eps=1e-8):
    m = u = 0
    for t in count(1):
        g = yield w
        m, u = b1 * m + (1 - b1) * g, np.maximum(b2 * u, np.abs(g) + eps)
        w = w - learning_rate * m / (1 - b1**t) / u


def nadam(w, learning_rate, b1=0.9, b2=0.999, eps=1e-8, momentum_decay=None):
    def mu(t):
        return b1 if momentum_decay is None else b1 * (1 - 0.5 * 0.96 ** (t * momentum_decay))

    m = n = 0
    for t in count(1):
        g = yield w
        m, n = b1 * m + (1 - b1) * g, b2 * n + (1 - b2) * g**2
        product = np.prod([mu(i) for i in range(1, t + 1)])
        m_bar = mu(t + 1) * m / (1 - product * mu(t + 1)) + (1 - mu(t)) * g / (1 - product)
        w = w - learning_rate * m_bar / (np.sqrt(n / (1 - b2**t)) + eps)


def simple_truncation(w, learning_rate, threshold, every=1):
    for t in count(1):
        w = w - rate_at(learning_rate, t) * (yield w)
        if t % every == 0:
            w = np.where(np.abs(w) <= threshold, 0, w)


def truncated_gradient(w, learning_rate, l1, threshold=np.inf, every=1):
    for t in count(1):
        eta = rate_at(learning_rate, t)
        w = w - eta * (yield w)
        if t % every == 0:
            w = np.where(np.abs(w) <= threshold, soft(w, eta * every * l1), w)


def fobos(w, learning_rate, l1=0.0, l2=0.0):
    for t in count(1):
        eta = rate_at(learning_rate, t)
        w = soft(w - eta * (yield w), eta * l1) / (1 + eta * l2)


def rda(w, learning_rate, l1=0.0, l2=0.0, rho=0.0):
    start, total = w, 0
    for t in count(1):
        total = total + (yield w)
        c = 1 / (learning_rate * np.sqrt(t))
        w = soft(c * start - total / t, l1 + rho * c) / (l2 + c)


def ftrl(w, learning_rate, beta=1.0, l1=0.0, l2=0.0, warm_start=False):
    z, n = -beta / learning_rate * w, 0
    if warm_start:
        z = z - l2 * w - l1 * np.sign(w)
    while True:
        g = yield w
        z = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / learning_rate * w
        n = n + g**2
        w = -soft(z, l1) / ((beta + np.sqrt(n)) / learning_rate + l2)


def path(method, gradients):
    """The weights after each step. A gradient is an array, or a function of the weights."""
    w, weights = next(method), []
    for g in gradients:
        w = method.send(g(w) if callable(g) else g)
        weights.append(w)
    return np.array(weights)


SLOPES = {
    "logistic": lambda m, y: expit(m) - (y > 0),
    "squared": lambda m, y: m - y,
    "hinge": lambda m, y: np.where(y > 0, -1.0 * (m < 1), 1.0 * (m > -1)),
    "poisson": lambda m, y: np.exp(m) - y,
}


def linear(
    name, settings, x, y, weights=None, loss="logistic", intercept=True, batch_size=1, base=None
):
    """`(margins, coef, intercept)` of a linear model trained from zeros on dense rows."""
    penalties = {"l1", "l2", "rho", "threshold"}
    unpenalised = {key: 0 if key in penalties else value for key, value in settings.items()}
    for_coef = globals()[name](np.zeros(x.shape[1]), **settings)
    for_bias = globals()[name](np.zeros(()), **unpenalised)
    coef, bias, margins = next(for_coef), next(for_bias), []
    weights = np.ones(len(y)) if weights is None else weights
    for start in range(0, len(y), batch_size):
        batch = slice(start, start + batch_size)
        margins.append(x[batch] @ coef + bias + (0 if base is None else base[batch]))
        slopes = SLOPES[loss](margins[-1], y[batch]) * weights[batch] / len(y[batch])
        coef, bias = for_coef.send(slopes @ x[batch]), for_bias.send(slopes.sum() * intercept)
    return np.concatenate(margins), coef, bias
