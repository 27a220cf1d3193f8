"""`handful export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from handful._utils.file_kinds import ONNX
from handful.cli.options import ModelFile
from handful.cli.output import check_output, print_result


def export(
    model_file: ModelFile,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    int8: Annotated[
        bool, Option("--int8", help="Quantise the encoder's weights: a quarter of the size.")
    ] = False,
    check: Annotated[
        Path | None, Option(metavar="PATH", help="Your own images, to check the file on too.")
    ] = None,
) -> None:
    """Write a model as one ONNX file, and check it against the model."""
    from handful.data.sources import find_images

    images = find_images([check] if check else [])
    check_output(output, ONNX, model_file, check)

    from handful.classifier.serialization import load_model
    from handful.export.exporter import write_onnx

    agreement = write_onnx(load_model(model_file), output, int8, images)
    print_result(
        f"Checked on {agreement.images} images, {agreement.images - len(images)} of them generated: "
        f"{agreement.same_label} get the model's label, and scores differ by at most "
        f"{agreement.difference:.1g}."
    )
    if images:
        change = f"{agreement.full_size_difference:.2g}"
        print_result(f"Given at full size instead, your images' probabilities change by up to {change}.")
    print_result(f"Saved {output} ({output.stat().st_size / 1e6:.1f} MB)")
