"""What the subcommands print: dicts for `--json`, and the same as text."""

import json
import math
import shlex
from collections.abc import Sequence
from typing import Any

from optax_ext._src.cli.optimizers import flag
from optax_ext._src.cli.terminal import printable

Summary = dict[str, Any]
_MAX_SHOWN_NAMES = 3
_LABEL_WIDTH = 17


def as_json(summary: Summary) -> str:
    """Returns strict JSON, in which NaN becomes null and infinity becomes a string."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: strict(value) for name, value in item.items()}
        if isinstance(item, list):
            return list(map(strict, item))
        if isinstance(item, float) and not math.isfinite(item):
            return None if math.isnan(item) else str(item)
        return item

    return json.dumps(strict(summary))


def summary_of(trained: Any, passes: int, grid: list[dict[str, float]]) -> Summary:
    """Returns what `train` reports. For a sweep, the top level describes the best model."""

    def scores(model: int | None) -> Summary:
        def of_model(value: Any) -> Any:
            return value if value is None or model is None else value[model].item()

        found = {name: of_model(getattr(trained, name)) for name in ("loss", "auc", "nonzero")}
        if passes > 1:
            found["last_pass_loss"] = of_model(trained.last_pass_loss)
        if trained.holdout:
            rows, loss, auc = trained.holdout
            found["holdout"] = {"rows": rows, "loss": of_model(loss), "auc": of_model(auc)}
        return found

    summary = {"rows": trained.rows, **scores(trained.best), "passes": passes}
    summary["constant_loss"] = trained.constant_loss
    if trained.holdout:
        summary["holdout"]["constant_loss"] = trained.holdout_constant_loss
        summary["best_pass"] = trained.best_pass
    summary["inferred"] = trained.settings["inferred"]
    summary |= {name: trained.settings[name] for name in ("positive", "negative")}
    summary["unlabelled"] = trained.unlabelled
    summary["looks_like_text"] = list(trained.looks_like_text)
    summary["looks_like_id"] = list(trained.looks_like_id)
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
    loss, constant_loss = scores["loss"], scores["constant_loss"]
    if None not in (loss, constant_loss) and not loss < constant_loss:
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
    if summary["unlabelled"]:
        lines.append(("without a label", f"{summary['unlabelled']:,}, which were only predicted"))
    if summary["positive"] is not None:
        other = "" if summary["negative"] is None else f", against {_setting(summary['negative'])}"
        lines.append(("positive class", _setting(summary["positive"]) + other))
    if summary["inferred"]:
        lines.append(("taken as numeric", _setting(summary["inferred"])))
    if grid:
        best = " ".join(f"{flag(name)} {value:g}" for name, value in grid[summary["best"]].items())
        lines.append(("best", f"{best}, by {'held-out' if holdout else 'progressive'} loss"))
    note = " (first pass)" if passes > 1 else ""
    lines.append(("progressive loss", _loss(summary) + note))
    lines.append(("a constant's", _loss(summary, "constant_loss")))
    lines.append(("AUC", _auc(summary) + note))
    if passes > 1:
        lines.append(("last pass's loss", _loss(summary, "last_pass_loss")))
    if holdout:
        if passes > 1:
            lines.append(("best pass", f"{summary['best_pass']}, which is the model kept"))
        lines.append(("held-out loss", f"{_loss(holdout)} on {holdout['rows']:,} rows"))
        lines.append(("a constant's", _loss(holdout, "constant_loss")))
        lines.append(("held-out AUC", _auc(holdout)))
    speed = f"{summary['rows_per_second']:,.0f} ({summary['seconds']:.1f} s in all)"
    lines.append(("non-zero weights", f"{summary['nonzero']:,} of {num_features:,}"))
    lines.append(("rows a second", speed))
    sweep = [_sweep(summary, list(grid[0]))] if grid else []
    return "\n\n".join([*sweep, _format_pairs(lines), *_hints(summary), *summary["warnings"]])


def _hints(summary: Summary) -> list[str]:
    hints = []
    if columns := summary["looks_like_text"]:
        hints.append(
            f"Looks like free text: {_setting(columns)}. Each whole cell was one category. To "
            f"learn from the words, train with --text {_argument(columns)}."
        )
    if columns := summary["looks_like_id"]:
        hints.append(
            f"Looks like an id: {_setting(columns)}. Nearly every row was a category of its own. "
            f"Train with --ignore {_argument(columns)}, or with --numeric for a measurement."
        )
    return hints


def _argument(columns: list[Any]) -> str:
    return printable(shlex.quote(",".join(map(str, columns))))


def _sweep(summary: Summary, names: list[str]) -> str:
    held_out = ["held-out loss", "held-out AUC"] if "holdout" in summary else []
    rows = [[*map(flag, names), "loss", "AUC", *held_out, "non-zero", ""]]
    for model, result in enumerate(summary["sweep"]):
        scores = [result, result["holdout"]] if held_out else [result]
        note = "best" if model == summary["best"] else ""
        if result["overflowed_at"]:
            note = f"overflowed at {result['overflowed_at']}"
        settings = [f"{result[name]:g}" for name in names]
        figures = [figure for score in scores for figure in (_loss(score), _auc(score))]
        rows.append([*settings, *figures, f"{result['nonzero']:,}", note])
    return _format_table(rows)


def evaluation(summary: Summary) -> str:
    rows = f"{summary['rows']:,}"
    return _format_pairs([("rows", rows), ("loss", _loss(summary)), ("AUC", _auc(summary))])


def inspection(report: Summary, has_names: bool) -> str:
    settings = {name: _setting(value) for name, value in report["settings"].items()}
    size, nonzero = report["num_features"], report["nonzero"]
    sparsity = [
        ("rows learnt", f"{report['rows']:,}"),
        ("weights seen", f"{report['seen']:,} of {size:,}"),
        ("non-zero weights", f"{nonzero:,} ({nonzero / max(report['seen'], 1):.1%} of those seen)"),
        ("intercept's value", f"{report['intercept']:.10g}"),
    ]
    parts = [_format_pairs([pair for pair in settings.items() if pair[1]]), _format_pairs(sparsity)]
    if report["columns"]:
        rows = [["index", "mean", "deviation", "numeric column"]]
        for column in report["columns"]:
            moments = f"{column['mean']:.10g}", f"{column['deviation']:.6g}"
            rows.append([str(column["index"]), *moments, _setting(column["name"])])
        parts.append(_format_table(rows))
    if report["heaviest"]:
        sizes = ["weight", "standardized"] if report["settings"]["normalize"] else ["weight"]
        rows = [["index", *sizes, *(["count", "feature"] if has_names else [""])]]
        for entry in report["heaviest"]:
            found = [f"{entry['count']:,}", _names(entry["names"])] if has_names else [""]
            rows.append([str(entry["index"]), *(f"{entry[size]:.6g}" for size in sizes), *found])
        hint = "" if has_names else "\n\nFor the features' names, give data files after the model."
        parts.append(_format_table(rows) + hint)
        centred = {column["name"] for column in report["columns"] if column["mean"]}
        if any(centred.intersection(cross) for cross in report["settings"]["cross"]):
            parts.append("In a cross, a numeric column stands for its difference from its mean.")
    return "\n\n".join(parts)


def _setting(value: Any) -> str:
    if not isinstance(value, list):
        return "" if value is None else printable(str(value))
    items = (":".join(map(str, part)) if isinstance(part, list) else str(part) for part in value)
    return ", ".join(printable(item) or '""' for item in items)


def _names(names: list[str]) -> str:
    shown = " or ".join(map(printable, names[:_MAX_SHOWN_NAMES]))
    return f"{shown} or others" if len(names) > _MAX_SHOWN_NAMES else shown or "(not in this data)"


def _format_number(value: float | None, style: str) -> str:
    return "undefined" if value is None or math.isnan(value) else format(value, style)


def _loss(scores: Summary, key: str = "loss") -> str:
    return _format_number(scores[key], ".6g")


def _auc(scores: Summary) -> str:
    return _format_number(scores["auc"], ".4f")


def _format_pairs(lines: Sequence[tuple[str, str]]) -> str:
    return "\n".join(f"{label:{_LABEL_WIDTH}} {text}" for label, text in lines)


def _format_table(rows: list[list[str]]) -> str:
    """Returns a table with numbers aligned right, and the last column, which is text, left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([*map(str.rjust, row[:-1], widths), row[-1]] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)
