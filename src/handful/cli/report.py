"""`handful report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from handful import defaults
from handful._utils.file_kinds import REPORT
from handful.cli.options import LabelledData, ModelFile, SkipUnreadable
from handful.cli.output import check_output, print_result, print_warning
from handful.errors import emit_warnings, suggest_skipping


def report(
    model_file: ModelFile,
    data: LabelledData,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The HTML file to write.")] = Path(
        "report.html"
    ),
    attacked: Annotated[int, Option(help="The number of images to attack.")] = defaults.REPORT_ATTACK_COUNT,
    examples: Annotated[
        Path | None, Option(metavar="DATA", help="The model's examples, if they have moved since the fit.")
    ] = None,
    skip_unreadable: SkipUnreadable = False,
) -> None:
    """Write one page on a model's accuracy and robustness on new labelled images."""
    from handful.data.sources import drop_unreadable, find_images, read_labelled_images

    example_images = find_images([examples] if examples else [])
    check_output(output, REPORT, model_file, data, examples)

    from handful.classifier.serialization import load_model
    from handful.classifier.summary import format_proportion
    from handful.report.assessment import assess_accuracy, assess_reliability, suggest_next_steps
    from handful.report.rendering import write_html_report

    model = load_model(model_file)
    test_data = read_labelled_images(data, True, model.classes)
    emit_warnings(*test_data.notes)
    if skip_unreadable:
        test_data = drop_unreadable(test_data)
    with suggest_skipping():
        metrics = write_html_report(model, test_data, output, attacked, example_images)
    print_warning(*metrics.describe_exclusions())
    print_result(
        str(assess_accuracy(metrics)),
        *(f"Next: {step}" for step in suggest_next_steps(metrics)),
        f"Accuracy on new images: {format_proportion(*metrics.accuracy)}",
        *map(str, assess_reliability(metrics)),
        f"Saved {output}",
    )
