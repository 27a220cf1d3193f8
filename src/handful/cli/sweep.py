"""`handful sweep`."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Option

from handful._utils import filesystem
from handful._utils.file_kinds import FIGURE, SWEEP
from handful.cli.options import EpisodeOptions, Strengths, expand_episode_options, parse_perturbation_series
from handful.cli.output import print_result


@expand_episode_options
def sweep(
    options: EpisodeOptions,
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The directory for sweep.json and sweep.png.")
    ],
    over: Annotated[
        str, Option(help="Any of noise, blur, jpeg, contrast, fog, fgsm, pgd and auto, separated by commas.")
    ] = "noise",
    strengths: Strengths = None,
) -> None:
    """Measure accuracy as a perturbation grows."""
    from handful.evaluation import sweep as sweeps
    from handful.heads.registry import make_head

    head = make_head(options.head)
    perturbations = list(chain(*parse_perturbation_series(over, strengths, options.steps)))
    filesystem.check_writable(output / "sweep.json", SWEEP)
    filesystem.check_writable(output / "sweep.png", FIGURE)
    evaluator = options.build_evaluator(perturbations)
    points: list[sweeps.SweepPoint] = []
    for perturbation in perturbations:
        points.append(point := sweeps.SweepPoint(perturbation, evaluator.run(head, perturbation)))
        sweeps.write_json(points, output / "sweep.json")  # An interrupted sweep keeps its finished points.
        if not options.as_json:
            if len(points) == 1:
                print_result(*point.result.format_settings(), "", sweeps.format_table_header())
            print_result(sweeps.format_table_row(point))
    sweeps.write_plot(points, output / "sweep.png")
    if options.as_json:
        print_result(*sweeps.format_json(points).splitlines())
