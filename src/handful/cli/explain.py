"""`handful explain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from handful._utils.file_kinds import FIGURE
from handful.cli.options import ModelFile, Strengths, parse_perturbation_series
from handful.cli.output import check_output, print_result
from handful.errors import HandfulError

_FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
_MAX_PANEL_COUNT = 300
_MAX_IMAGE_COUNT = 24


def explain(
    model_file: ModelFile,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Images, or a small directory of them.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The figure to write.")] = Path(
        "explanation.png"
    ),
    label: Annotated[str | None, Option(help="The class to explain. [default: the predicted one]")] = None,
    over: Annotated[
        str,
        Option(help="Show the map under any of fgsm, pgd, noise, blur, jpeg, contrast and fog, with commas."),
    ] = "",
    strengths: Strengths = None,
) -> None:
    """Draw heat maps of the evidence that a model finds in each image."""
    from handful.data.decoding import get_image_name
    from handful.data.sources import find_images

    images = find_images(paths)
    if output.suffix.lower() not in _FIGURE_SUFFIXES:
        raise HandfulError(f"--output must end in one of {', '.join(_FIGURE_SUFFIXES)}, got {output}.")
    if strengths and not over:
        raise HandfulError("--strengths goes with --over.")

    from handful.classifier.serialization import load_model
    from handful.explain import visualization
    from handful.explain.saliency import Explainer

    check_output(output, FIGURE, model_file, *(image for image in images if isinstance(image, Path)))
    all_series = parse_perturbation_series(over, strengths)
    panel_count = len(images) * max(1, sum(map(len, all_series)))
    if len(images) > _MAX_IMAGE_COUNT or panel_count > _MAX_PANEL_COUNT:
        raise HandfulError(
            f"One figure holds up to {_MAX_IMAGE_COUNT} images and {_MAX_PANEL_COUNT} heat maps, "
            f"got {len(images)} and {panel_count}."
        )
    explainer, rows = Explainer(load_model(model_file)), []
    for index, image in enumerate(images):
        name = get_image_name(image, index)
        clean = explainer.explain_image(image, label, with_attention=not all_series)
        print_result(f"{name}: {visualization.format_prediction(clean)}")
        clean_panels = visualization.build_clean_panels(Path(name).name, clean)
        if not all_series:
            rows.append(clean_panels)
        for series in all_series:
            panels = [
                visualization.build_perturbed_panel(clean, explainer.explain_perturbed(clean, item), item)
                for item in series
            ]
            print_result(*("  " + "; ".join(panel.title_lines) for panel in panels[1:]))
            rows.append([clean_panels[0], *panels])
    visualization.write_figure(rows, output)
    print_result(f"Saved {output}")
