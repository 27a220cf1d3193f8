"""Heatmaps as images, and a figure of them."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib import colormaps
from PIL import Image
from torch import Tensor

from handful._utils.file_kinds import FIGURE
from handful._utils.filesystem import open_atomic_writer
from handful.evaluation.conditions import Perturbation
from handful.explain.saliency import Explanation, compute_total_variation

_PANEL_INCHES = 1.9
_MAX_TITLE_LENGTH = 26


class Panel(NamedTuple):
    title_lines: list[str]
    image: Image.Image


def render_overlay(image: Tensor, heatmap: Tensor | None = None) -> Image.Image:
    """Blend `heatmap` [S, S] over `image` [3, S, S]. Low values only darken it, so it stays legible."""
    pixels = image.permute(1, 2, 0).numpy()
    if heatmap is not None:
        opacity = 0.35 + 0.35 * heatmap.numpy()[..., None]
        pixels = pixels * (1 - opacity) + colormaps["inferno"](heatmap.numpy())[..., :3] * opacity
    return Image.fromarray((255 * pixels).round().astype("uint8"))


def format_prediction(explanation: Explanation) -> str:
    return f"{explanation.label}, {explanation.confidence:.0%}"


def build_clean_panels(name: str, explanation: Explanation) -> list[Panel]:
    """Return the image, its Grad-CAM map and any attention maps."""
    image = explanation.image
    return [
        Panel([name, format_prediction(explanation)], render_overlay(image)),
        Panel(["Grad-CAM", str(explanation.target_label)], render_overlay(image, explanation.heat)),
        *(Panel([title], render_overlay(image, heatmap)) for title, heatmap in explanation.attention.items()),
    ]


def build_perturbed_panel(clean: Explanation, perturbed: Explanation, perturbation: Perturbation) -> Panel:
    title_lines = [
        f"{perturbation.kind} {perturbation.formatted_strength}",
        f"moved {compute_total_variation(clean.heat, perturbed.heat):.2f}",
        format_prediction(perturbed),
    ]
    return Panel(title_lines, render_overlay(perturbed.image, perturbed.heat))


def write_figure(rows: Sequence[Sequence[Panel]], path: Path) -> None:
    from matplotlib.figure import Figure  # A slow import that the server does not need.

    column_count = max(map(len, rows))
    figure = Figure(
        figsize=(_PANEL_INCHES * column_count, (_PANEL_INCHES + 0.45) * len(rows)), layout="constrained"
    )
    for row_index, panels in enumerate(rows):
        for column_index, panel in enumerate(panels):
            axes = figure.add_subplot(len(rows), column_count, row_index * column_count + column_index + 1)
            axes.imshow(panel.image)
            axes.set_title("\n".join(map(_truncate_line, panel.title_lines)), fontsize=8, parse_math=False)
            axes.set_axis_off()
    with open_atomic_writer(path, FIGURE) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The command also prints the names.
        figure.savefig(temporary_path, format=path.suffix[1:].lower(), dpi=130)


def _truncate_line(line: str) -> str:
    line = line.encode(errors="replace").decode()
    return line if len(line) <= _MAX_TITLE_LENGTH else f"{line[: _MAX_TITLE_LENGTH - 9]}…{line[-8:]}"
