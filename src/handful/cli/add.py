"""`handful add`."""

from typing import Annotated

from typer import Option

from handful.cli.options import LabelledData, ModelFile, SkipUnreadable
from handful.cli.output import load_for_update, save_and_summarize
from handful.errors import HandfulError, emit_warnings


def add(
    model_file: ModelFile,
    data: LabelledData,
    label: Annotated[str | None, Option(help="Take DATA as images of this one class.")] = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Add classes, or more examples of existing ones. Only the new images are encoded."""
    from handful.data.labels import LabelledImages
    from handful.data.sources import find_images, read_labelled_images

    if label == "":
        raise HandfulError("--label is empty.")
    with load_for_update(model_file) as model:
        if label is None:
            new_data = read_labelled_images(data, known_classes=model.classes)
        else:
            new_data = LabelledImages(images := find_images([data]), [label] * len(images))
        emit_warnings(*new_data.notes)
        save_and_summarize(model.add_examples(new_data, skip_unreadable), model_file)
