"""`handful train`."""

from functools import partial as bind_arguments
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from handful.cli.options import Data, Overrides, Partial, Root, SplitSeed
from handful.cli.output import print_result
from handful.errors import emit_warnings


def train(
    source: Annotated[
        str,
        Argument(
            metavar="RECIPE",
            help="strong, robust, supervised, protonet, hela-vfa, anrot-paper, anrot, vae, flat, flat-cub, "
            "flat-mini, flat-cross, robust-fit, or a TOML file.",
        ),
    ],
    data: Data,
    output: Annotated[Path, Option("--output", "-o", metavar="RUN", help="The run directory.")],
    root: Root = None,
    steps: Annotated[int | None, Option(help="The number of steps. [default: the recipe's]")] = None,
    minutes: Annotated[float | None, Option(help="Take as many steps as fit in this time.")] = None,
    seed: Annotated[int, Option(help="The seed of the weights, the batches and their perturbations.")] = 0,
    overrides: Overrides = None,
    log_with: Annotated[
        list[str] | None,
        Option(metavar="TRACKER", help="Also log to a tracker of accelerate, such as wandb or mlflow."),
    ] = None,
    partial: Partial = False,
    split_seed: SplitSeed = 0,
) -> None:
    """Train an encoder. The same command resumes a run that was stopped."""
    from handful.training.recipe_files import load_recipe

    recipe = load_recipe(source, overrides or [])

    from handful.datasets.opening import open_dataset
    from handful.training import loop, sampling

    size = sampling.get_image_size(recipe)
    open_split = bind_arguments(
        open_dataset, data, root, photo_size=size, partial=partial, split_seed=split_seed
    )
    # Before the process group exists, since building the cache can outlast the timeout of a barrier.
    dataset, validation = sampling.load_splits(recipe, open_split)
    process_group = loop.join_process_group()
    is_main_process = not process_group or process_group.is_main_process
    if is_main_process:
        emit_warnings(*dataset.notes)
    result = loop.train(
        recipe, dataset, validation, output, steps=steps, minutes=minutes, seed=seed, log_with=log_with
    )
    if is_main_process and (best := result.best):
        print_result(f"Trained for {result.steps} steps in {result.seconds / 60:.1f} minutes.")
        if "val_accuracy" in best:
            attacked = f", {best['val_attacked']:.1f} % under attack" if "val_attacked" in best else ""
            print_result(
                f"Kept step {best['step']}: {best['val_accuracy']:.1f} % on the validation classes{attacked}."
            )
        print_result(f"Saved {output / 'encoder.safetensors'}")
    if process_group:
        process_group.destroy_process_group()
