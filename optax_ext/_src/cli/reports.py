"""What the subcommands print: dicts for `--json`, and the same as text."""

import json
import math
from collections.abc import Sequence
from typing import Any

from optax_ext._src.cli.optimizers import flag

Summary = dict[str, Any]


def as_json(summary: Summary) -> str:
    """JSON has neither NaN, which becomes null, nor infinity, which becomes a string."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: strict(own) for name, own in item.items()}
        if isinstance(item, list):
            return list(map(strict, item))
        if isinstance(item, float) and not math.isfinite(item):
            return None if math.isnan(item) else str(item)
        return item

    return json.dumps(strict(summary))


def summary_of(trained: Any, passes: int, grid: list[dict[str, float]]) -> Summary:
    """The top level of a sweep's is its best model's."""

    def scores(model: int | None) -> Summary:
        def own(value: Any) -> Any:
            return value if value is None or model is None else value[model].item()

        found = {name: own(getattr(trained, name)) for name in ("loss", "auc", "nonzero")}
        if passes > 1:
            found["last_pass_loss"] = own(trained.last_pass_loss)
        if trained.holdout:
            rows, loss, auc = trained.holdout
            found["holdout"] = {"rows": rows, "loss": own(loss), "auc": own(auc)}
        return found

    summary = {"rows": trained.rows, **scores(trained.best), "passes": passes}
    summary["constant_loss"] = trained.constant_loss
    if trained.holdout:
        summary["holdout"]["constant_loss"] = trained.holdout_constant_loss
        summary["best_pass"] = trained.best_pass
    summary["inferred"] = trained.settings["inferred"]
    summary["sorted_by_label"] = trained.sorted_by_label
    summary["warnings"] = _warnings(summary)
    summary["seconds"] = trained.seconds
    summary["rows_per_second"] = passes * trained.rows / trained.seconds
    if grid:
        summary["best"] = trained.best
        summary["sweep"] = [
            {**settings, **scores(model), "overflowed_at": trained.failures[model]}
            for model, settings in enumerate(grid)
        ]
    return summary


def _warnings(summary: Summary) -> list[str]:
    found, scores = [], summary.get("holdout", summary)
    if summary["sorted_by_label"]:
        found.append(
            "The rows are sorted by label, or nearly. The model follows the latest labels, so the "
            "progressive scores flatter it. Train with --shuffle."
        )
    if (
        None not in (scores["loss"], scores["constant_loss"])
        and not scores["loss"] < scores["constant_loss"]
    ):
        where = "progressively" if scores is summary else "on the held-out rows"
        found.append(
            f"The model is no better than a constant {where}. Check the columns' roles, or try "
            "--learning-rate 0.01,0.1,1."
        )
    return found


def training(summary: Summary, grid: list[dict[str, float]], num_features: int) -> str:
    passes, holdout = summary["passes"], summary.get("holdout")
    rows = f"{summary['rows']:,}" + (f" in each of {passes} passes" if passes > 1 else "")
    lines = [("rows", rows)]
    if summary["inferred"]:
        lines.append(("taken as numeric", _setting(summary["inferred"])))
    if grid:
        best = " ".join(f"{flag(name)} {own:g}" for name, own in grid[summary["best"]].items())
        lines.append(("best", f"{best}, by {'held-out' if holdout else 'progressive'} loss"))
    note = " (first pass)" if passes > 1 else ""
    lines.append(("progressive loss", _loss(summary) + note))
    lines += [
        ("a constant's", _shown(summary["constant_loss"], ".6g")),
        ("AUC", _auc(summary) + note),
    ]
    if passes > 1:
        lines.append(("last pass's loss", _shown(summary["last_pass_loss"], ".6g")))
    if holdout:
        if passes > 1:
            lines.append(("best pass", f"{summary['best_pass']}, which is the model kept"))
        lines.append(("held-out loss", f"{_loss(holdout)} on {holdout['rows']:,} rows"))
        lines.append(("a constant's", _shown(holdout["constant_loss"], ".6g")))
        lines.append(("held-out AUC", _auc(holdout)))
    speed = f"{summary['rows_per_second']:,.0f} ({summary['seconds']:.1f} s in all)"
    lines.append(("non-zero weights", f"{summary['nonzero']:,} of {num_features:,}"))
    lines.append(("rows a second", speed))
    sweep = [_sweep(summary, list(grid[0]))] if grid else []
    return "\n\n".join([*sweep, _labelled(lines), *summary["warnings"]])


def _sweep(summary: Summary, names: list[str]) -> str:
    held_out = ["held-out loss", "held-out AUC"] if "holdout" in summary else []
    rows = [[*map(flag, names), "loss", "AUC", *held_out, "non-zero", ""]]
    for model, own in enumerate(summary["sweep"]):
        scores = [own, own["holdout"]] if held_out else [own]
        note = "best" if model == summary["best"] else ""
        rows.append(
            [
                *(f"{own[name]:g}" for name in names),
                *(shown(score) for score in scores for shown in (_loss, _auc)),
                f"{own['nonzero']:,}",
                f"overflowed at {own['overflowed_at']}" if own["overflowed_at"] else note,
            ]
        )
    return _table(rows)


def evaluation(summary: Summary) -> str:
    rows = f"{summary['rows']:,}"
    return _labelled([("rows", rows), ("loss", _loss(summary)), ("AUC", _auc(summary))])


def inspection(report: Summary, has_names: bool) -> str:
    settings = {name: _setting(own) for name, own in report["settings"].items()}
    size, nonzero = report["num_features"], report["nonzero"]
    sparsity = [
        ("rows learnt", f"{report['rows']:,}"),
        ("weights seen", f"{report['seen']:,} of {size:,}"),
        ("non-zero weights", f"{nonzero:,} ({nonzero / max(report['seen'], 1):.1%} of those seen)"),
        ("intercept's value", f"{report['intercept']:.10g}"),
    ]
    parts = [_labelled([pair for pair in settings.items() if pair[1]]), _labelled(sparsity)]
    if report["columns"]:
        rows = [
            [
                str(one["index"]),
                f"{one['mean']:.10g}",
                f"{one['deviation']:.6g}",
                _setting(one["name"]),
            ]
            for one in report["columns"]
        ]
        parts.append(_table([["index", "mean", "deviation", "numeric column"], *rows]))
    if report["heaviest"]:
        sizes = ["weight", "standardized"] if report["settings"]["normalize"] else ["weight"]
        rows = [["index", *sizes, *(["count", "feature"] if has_names else [""])]]
        for own in report["heaviest"]:
            found = [f"{own['count']:,}", _names(own["names"])] if has_names else [""]
            rows.append([str(own["index"]), *(f"{own[size]:.6g}" for size in sizes), *found])
        hint = "" if has_names else "\n\nFor the features' names, give data files after the model."
        parts.append(_table(rows) + hint)
        centred = {column["name"] for column in report["columns"] if column["mean"]}
        if any(centred.intersection(cross) for cross in report["settings"]["cross"]):
            parts.append("In a cross, a numeric column stands for its difference from its mean.")
    return "\n\n".join(parts)


def _setting(value: Any) -> str:
    if not isinstance(value, list):
        return "" if value is None else _printable(str(value))
    items = (":".join(map(str, own)) if isinstance(own, list) else str(own) for own in value)
    return ", ".join(_printable(item) or '""' for item in items)


def _names(names: list[str]) -> str:
    shown = " or ".join(map(_printable, names[:3])) + (" or others" if len(names) > 3 else "")
    return shown or "(not in this data)"


def _printable(text: str) -> str:
    """A cell may hold line breaks, or a terminal's control codes."""
    return "".join(own if own.isprintable() else ascii(own)[1:-1] for own in text)


def _shown(value: float | None, style: str) -> str:
    return "undefined" if value is None or math.isnan(value) else format(value, style)


def _loss(scores: Summary) -> str:
    return _shown(scores["loss"], ".6g")


def _auc(scores: Summary) -> str:
    return _shown(scores["auc"], ".4f")


def _labelled(lines: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:17} {text}" for label, text in lines)


def _table(rows: list[list[str]]) -> str:
    """Numbers to the right, and the last column, which is text, to the left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([*map(str.rjust, row[:-1], widths), row[-1]] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
