"""`handful demo`: `fit` and `report` on the digit images that scikit-learn includes."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from handful import defaults
from handful._utils import filesystem
from handful.cli.fit import fit
from handful.cli.options import EncoderName, Weights
from handful.cli.output import print_result
from handful.cli.report import report

_TRAIN_IMAGES_PER_DIGIT = 10
_TEST_IMAGES_PER_DIGIT = 15
_IMAGE_SIZE = 64
_ATTACK_COUNT = 10


def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")] = Path(
        "handful-demo"
    ),
    encoder: EncoderName = defaults.ENCODER,
    weights: Weights = None,
) -> None:
    """Fit on ten handwritten examples of each digit, and report on others."""
    train_directory, test_directory = output / "digit-examples", output / "digits-held-back"
    model_file, report_file = output / "digits.safetensors", output / "report.html"
    with filesystem.wrap_write_errors(output):
        _write_digits(train_directory, test_directory)
    print_result(_format_command("fit", train_directory, "-o", model_file))
    fit(train_directory, model_file, encoder, weights=weights)
    print_result(
        "",
        _format_command("report", model_file, test_directory, "-o", report_file, "--attacked", _ATTACK_COUNT),
    )
    report(model_file, test_directory, report_file, _ATTACK_COUNT)


def _format_command(*arguments: object) -> str:
    return f"$ handful {shlex.join(map(str, arguments))}"


def _write_digits(train_directory: Path, test_directory: Path) -> None:
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, generator = load_digits(), np.random.default_rng(0)
    for digit in range(10):
        indices = generator.permutation(np.flatnonzero(digits.target == digit))
        for rank, index in enumerate(indices[: _TRAIN_IMAGES_PER_DIGIT + _TEST_IMAGES_PER_DIGIT]):
            directory = (train_directory if rank < _TRAIN_IMAGES_PER_DIGIT else test_directory) / str(digit)
            directory.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray((255 - digits.images[index] * 255 / 16).astype(np.uint8))
            image.resize((_IMAGE_SIZE, _IMAGE_SIZE), Image.Resampling.BICUBIC).save(
                directory / f"{index}.png"
            )
