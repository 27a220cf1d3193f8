"""`handful remove`."""

from typing import Annotated

from typer import Argument

from handful.cli.options import ModelFile
from handful.cli.output import load_for_update, save_and_summarize


def remove(
    model_file: ModelFile, classes: Annotated[list[str], Argument(metavar="CLASS...", help="Class names.")]
) -> None:
    """Remove classes and their examples."""
    with load_for_update(model_file) as model:
        save_and_summarize(model.remove_classes(classes), model_file)
