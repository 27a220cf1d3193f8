"""`handful reproduce`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from handful.cli.options import Overrides, Partial, Root
from handful.cli.output import print_result


def reproduce(
    table: Annotated[
        str,
        Argument(metavar="TABLE", help="anrot-2 to anrot-12, flat-1 to flat-5, flat-figure-4 or flat-gain."),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="The directory for the table and its runs.")
    ],
    root: Root = None,
    data: Annotated[str, Option(help="Other data than the paper's for this table.", show_default=False)] = "",
    minutes: Annotated[
        float | None, Option(help="Training time for the whole table. [default: the recipes' own lengths]")
    ] = None,
    steps: Annotated[int | None, Option(help="Steps for each run, in place of --minutes.")] = None,
    overrides: Overrides = None,
    episodes: Annotated[int, Option(help="Test episodes. Attacks take a sixth of them.")] = 600,
    images: Annotated[int, Option(help="Test images for FID.")] = 10_000,
    fid_encoder: Annotated[str | None, Option(help="A network for FID in place of Inception.")] = None,
    test_data: Annotated[str, Option(help="The test data of flat-5.")] = "cub",
    test_root: Annotated[Path | None, Option(help="The --root of --test-data.")] = None,
    seed: Annotated[int, Option(help="The seed of the runs and the episodes.")] = 0,
    partial: Partial = False,
) -> None:
    """Measure one of the papers' tables again. The same command resumes it."""
    from handful.reproduction.registry import reproduce_table
    from handful.reproduction.study import Study

    study = Study(
        data,
        root,
        output,
        minutes,
        steps,
        overrides or [],
        episodes,
        images,
        fid_encoder,
        test_data,
        test_root,
        seed,
        partial,
    )
    print_result(*reproduce_table(table, study).format_lines())
