"""Accuracy against the strength of a perturbation, as a table, JSON and a plot."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from handful._utils.file_kinds import FIGURE, SWEEP
from handful._utils.filesystem import open_atomic_writer
from handful.evaluation.conditions import Perturbation
from handful.evaluation.metrics import Result

_ACCURACY_COLOR, _DISPLACEMENT_COLOR = "tab:blue", "tab:orange"


@dataclass(frozen=True)
class SweepPoint:
    perturbation: Perturbation
    result: Result


def format_table_header() -> str:
    return f"{'kind':10}{'strength':10}{'accuracy':16}displacement"


def format_table_row(point: SweepPoint) -> str:
    kind, strength = point.perturbation.kind, point.perturbation.formatted_strength
    return f"{kind:10}{strength:10}{point.result.formatted_accuracy:16}{point.result.displacement:.3f}"


def format_json(points: Sequence[SweepPoint]) -> str:
    return json.dumps([point.result.as_dict() for point in points], indent=1)


def write_json(points: Sequence[SweepPoint], path: Path) -> None:
    with open_atomic_writer(path, SWEEP) as temporary_path:
        temporary_path.write_text(format_json(points) + "\n", "utf-8")


def write_plot(points: Sequence[SweepPoint], path: Path) -> None:
    """A column for each kind of perturbation: accuracy with its interval above, displacement below."""
    from matplotlib.figure import Figure

    kinds = list(dict.fromkeys(point.perturbation.kind for point in points))
    figure = Figure(figsize=(max(6.5, 3.4 * len(kinds)), 5.5), layout="constrained")
    grid = figure.subplots(2, len(kinds), sharex="col", sharey="row", squeeze=False, height_ratios=(2, 1))
    for kind, (accuracy_axes, displacement_axes) in zip(kinds, grid.T, strict=True):
        curve = [point for point in points if point.perturbation.kind == kind]
        results, x_values = [point.result for point in curve], range(len(curve))
        accuracies, errors = [result.accuracy for result in results], [result.ci95 or 0 for result in results]
        accuracy_axes.errorbar(x_values, accuracies, errors, marker="o", capsize=3, color=_ACCURACY_COLOR)
        accuracy_axes.set(title=kind, ylim=(-2, 102))
        displacement_axes.plot(
            x_values, [result.displacement for result in results], marker="o", color=_DISPLACEMENT_COLOR
        )
        displacement_axes.set_xticks(
            x_values, [point.perturbation.formatted_strength for point in curve], rotation=45
        )
        displacement_axes.set_xlabel(curve[0].perturbation.strength_name)
        for axes in (accuracy_axes, displacement_axes):
            axes.grid(alpha=0.3)
    grid[0, 0].set_ylabel("accuracy, %")
    grid[1, 0].set_ylabel("displacement")
    lines = points[0].result.format_settings(include_notes=False)
    figure.suptitle("\n".join(lines), fontsize=8, x=0.01, ha="left", parse_math=False)
    with open_atomic_writer(path, FIGURE) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=130)
