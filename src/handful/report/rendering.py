"""A report as one HTML file. Its SVG charts hold none of the user's text."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from handful._utils.file_kinds import REPORT
from handful._utils.filesystem import check_writable, open_atomic_writer
from handful._utils.formatting import format_data_url, format_epsilon
from handful.classifier.model import Model
from handful.data.decoding import ImageInput
from handful.data.labels import LabelledImages
from handful.evaluation.robustness import PGD_STEPS
from handful.report.assessment import (
    ROBUST_RETENTION,
    assess_accuracy,
    assess_reliability,
    suggest_next_steps,
)
from handful.report.error_analysis import build_confusion_matrix, find_top_errors
from handful.report.metrics import AccuracyCurve, ReportMetrics, compute_report_metrics
from handful.version import __version__

_CHART_COLOR = "#2456c8"


def write_html_report(
    model: Model, data: LabelledImages, path: Path, attack_count: int, example_images: Sequence[ImageInput]
) -> ReportMetrics:
    check_writable(path, REPORT)
    metrics = compute_report_metrics(model, data, attack_count)
    environment = Environment(
        loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"percent": "{:.0%}".format, "epsilon": format_epsilon}
    html = environment.get_template("report.html").render(
        metrics=metrics,
        spec=model.encoder.spec,
        overall=assess_accuracy(metrics),
        assessments=assess_reliability(metrics),
        next_steps=suggest_next_steps(metrics),
        matrix=build_confusion_matrix(metrics),
        errors=find_top_errors(metrics, example_images),
        calibration_chart=_plot_calibration(metrics.calibration_curve),
        noise_chart=_plot_robustness(metrics.noise_curve, "noise", "{:g}".format),
        attack_chart=metrics.attack_curve
        and _plot_robustness(metrics.attack_curve, "attack size", format_epsilon),
        robust_retention=ROBUST_RETENTION,
        attack_steps=PGD_STEPS,
        version=__version__,
    )
    with open_atomic_writer(path, REPORT) as temporary_path:
        temporary_path.write_text(html, "utf-8", "backslashreplace")
    return metrics


def _plot_calibration(curve: AccuracyCurve) -> str:
    axes = _plot_accuracy(list(curve), curve, "confidence", linestyle="none")
    axes.plot([0, 1], [0, 1], "--", color="grey", linewidth=1)
    axes.set_xlim(0, 1.03)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _encode_svg_url(axes)


def _plot_robustness(curve: AccuracyCurve, x_label: str, format_strength: Callable[[float], str]) -> str:
    axes = _plot_accuracy(range(len(curve)), curve, x_label, linestyle="-")
    axes.set_xticks(range(len(curve)), list(map(format_strength, curve)))
    return _encode_svg_url(axes)


def _plot_accuracy(x_values: Sequence[float], curve: AccuracyCurve, x_label: str, linestyle: str) -> Axes:
    axes = Figure(figsize=(3.6, 2.9), layout="constrained").subplots()
    values, lows, highs = zip(*((point.value, *point.interval) for point in curve.values()), strict=True)
    axes.vlines(x_values, lows, highs, color=_CHART_COLOR, alpha=0.4)
    axes.plot(x_values, values, marker="o", linestyle=linestyle, color=_CHART_COLOR)
    axes.set(xlabel=x_label, ylabel="accuracy", ylim=(-0.03, 1.03))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _encode_svg_url(axes: Axes) -> str:
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(stream := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return format_data_url(stream.getvalue(), "image/svg+xml")
