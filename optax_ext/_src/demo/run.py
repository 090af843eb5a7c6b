"""Sweeps each method's penalty in one pass, then prints and plots loss against sparsity."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

import optax_ext as ox
from optax_ext._src.demo import flights

_SETTINGS = 8
_BUDGETS = (300, 1_000, 3_000)


def _methods() -> dict[str, Any]:
    def between(low: float, high: float) -> np.ndarray:
        return np.geomspace(low, high, _SETTINGS)

    # Each learning rate is near that method's best on these flights.
    # FTRL's l1 is a total over the stream. The others' is paid at every step.
    return {
        "simple truncation": ox.simple_truncation(0.08, between(0.02, 1), every=100),
        "truncated gradient": ox.truncated_gradient(0.08, between(2e-6, 2e-2), threshold=0.5),
        "FOBOS": ox.fobos(0.08, l1=between(2e-6, 2e-2)),
        "RDA": ox.rda(15.0, l1=between(1e-6, 3e-4)),
        "FTRL": ox.ftrl(1.0, l1=between(0.3, 100), l2=1.0),
    }


def run(plot: Path) -> None:
    if not plot.parent.is_dir():
        raise ValueError(f"--plot is in the folder {plot.parent}, which does not exist.")
    if plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot must end in .png, .svg or .pdf, got {plot.name}.")
    table = flights.load()
    late = float(np.mean(table["label"].to_numpy()))
    constant = -(late * np.log(late) + (1 - late) * np.log(1 - late))
    print(f"Will a flight be over 15 minutes late? {len(table):,} flights from New York, 2013.")
    print("Each is predicted, then learnt from. Lower log loss is better.")
    print(f"Always predicting the mean, {late:.1%}, gives {constant:.4f}.\n")
    print(f"{'':18}{'best setting':>25}{'best loss with at most':>30}")
    budgets = "".join(f"{budget:>8,}" for budget in _BUDGETS)
    print(f"{'method':18}{'loss':>8}{'AUC':>7}{'weights':>10}  {budgets} weights")
    results = {}
    for name, optimizer in _methods().items():
        results[name] = ox.io.train(table, optimizer, ox.io.Features(bits=18), num_models=_SETTINGS)
        print(_table_row(name, results[name]), flush=True)
    _figure(results, constant).savefig(plot, dpi=150)
    print("\nDelays come and go with the weather, which favours the first three's constant step.")
    print(f"Saved {plot}: loss against non-zero weights, for {_SETTINGS} penalties a method.")


def _table_row(name: str, trained: Any) -> str:
    best = trained.loss.argmin()
    within = (trained.loss[trained.nonzero <= budget] for budget in _BUDGETS)
    budgets = "".join(f"{losses.min():8.4f}" if len(losses) else f"{'-':>8}" for losses in within)
    scores = f"{trained.loss[best]:8.4f}{trained.auc[best]:7.3f}{trained.nonzero[best]:10,}"
    return f"{name:18}{scores}  {budgets}"


def _figure(results: dict[str, Any], constant: float) -> Figure:
    figure = Figure((7.5, 5), layout="constrained")
    axes = figure.subplots()
    for marker, (name, trained) in zip("v^sDo", results.items(), strict=True):
        axes.plot(trained.nonzero, trained.loss, marker=marker, markersize=5, label=name)
    axes.axhline(constant, color="grey", linestyle="--", label="always the mean")
    axes.set(
        title="Late arrivals of New York flights, 2013: one pass, eight penalties a method",
        xscale="log",
        xlabel="non-zero weights at the end (fewer is better)",
        ylabel="progressive log loss (lower is better)",
    )
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
