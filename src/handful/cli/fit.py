"""`handful fit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from handful import defaults
from handful._utils.file_kinds import MODEL
from handful._utils.formatting import parse_number
from handful.cli.options import HEAD_HELP, EncoderName, Finetune, LabelledData, Size, SkipUnreadable, Weights
from handful.cli.output import check_output, save_and_summarize
from handful.errors import emit_warnings


def fit(
    data: LabelledData,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    encoder: EncoderName = defaults.ENCODER,
    head: Annotated[str, Option(help=HEAD_HELP)] = defaults.HEAD,
    weights: Weights = None,
    size: Size = None,
    finetune: Finetune = False,
    robust: Annotated[bool, Option("--robust", help="Tune the encoder against attacks and noise.")] = False,
    epsilon: Annotated[
        str | None, Option(help="The size of the attacks of --robust. [default: 2/255]")
    ] = None,
    minutes: Annotated[
        float | None, Option(help="The time budget of --robust, in place of a number of steps.")
    ] = None,
    unlabelled: Annotated[Path | None, Option(metavar="DIR", help="Unlabelled images for --robust.")] = None,
    validation: Annotated[
        Path | None, Option(metavar="DATA", help="Other labelled images, for clean and attacked accuracy.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set", metavar="KEY=VALUE", help="Override a tuning key, as in finetune.steps=100 or steps=400."
        ),
    ] = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Make a classifier from labelled images."""
    from handful.data.labels import check_class_limit, check_classes
    from handful.data.sources import find_images, read_labelled_images

    # The inputs are checked before the slow import of torch.
    train_data = read_labelled_images(data)
    check_class_limit(train_data.labels)
    emit_warnings(*train_data.notes)
    check_classes(train_data.labels)
    validation_data = read_labelled_images(validation, True, train_data.labels) if validation else None
    emit_warnings(*(validation_data.notes if validation_data else ()))
    unlabelled_images = find_images([unlabelled]) if unlabelled else None
    check_output(output, MODEL, data, Path(encoder), weights, unlabelled, validation)

    from handful.classifier.fitting import fit_model
    from handful.training.tuning_config import build_tuning_config

    parsed_epsilon = None if epsilon is None else parse_number(epsilon)
    model = fit_model(
        train_data,
        encoder,
        head,
        weights=weights,
        size=size,
        tuning=build_tuning_config(finetune, robust, parsed_epsilon, minutes, overrides or []),
        unlabelled=unlabelled_images,
        validation=validation_data,
        skip_unreadable=skip_unreadable,
    )
    save_and_summarize(model, output)
