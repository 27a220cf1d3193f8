"""Reports, heat maps and ONNX files from Python. `load_onnx` needs no PyTorch, so the imports are lazy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handful import defaults
from handful._utils.progress import show_progress
from handful.data.in_memory import AnyImage, Images, collect_images, collect_labelled_images, convert_image
from handful.data.labels import validate_label
from handful.errors import HandfulError

if TYPE_CHECKING:
    from handful.classifier.estimator import Classifier
    from handful.classifier.model import Model
    from handful.explain.saliency import Explanation
    from handful.export.exporter import Agreement
    from handful.export.onnx_model import OnnxModel
    from handful.report.metrics import ReportMetrics


def write_report(
    model: "Classifier",
    path: str | PathLike[str],
    images: Images,
    labels: Iterable[Any] | None = None,
    *,
    groups: Iterable[Any] | None = None,
    attacked: int = defaults.REPORT_ATTACK_COUNT,
    examples: Images = (),
) -> "ReportMetrics":
    """Write one HTML page on a classifier's accuracy, calibration and robustness, as `handful report` does.

    Images that repeat the classifier's examples, or each other, are excluded.

    Args:
        model: A fitted classifier.
        path: The HTML file to write.
        images: Test images, in any form that [`Classifier.fit`][handful.Classifier.fit] takes.
        labels: One label for each image, unless `images` has its own.
        groups: One name for each image. Images with the same name show one object, and count once.
        attacked: The number of images to attack with PGD. 0 skips the attack, which needs gradients.
        examples: The classifier's examples, for their thumbnails, if they have moved since the fit.

    Returns:
        The metrics that the page shows.

    Example:
        ```python
        metrics = handful.write_report(model, "report.html", "other-photos/", attacked=10)
        print(metrics.accuracy.value, metrics.accuracy.interval)
        ```
    """
    with _use_classifier(model) as fitted:
        from handful.report.rendering import write_html_report

        data = collect_labelled_images(images, labels, groups, True, fitted.classes)
        return write_html_report(fitted, data, Path(path), attacked, collect_images(examples))


def heat_map(model: "Classifier", image: AnyImage, label: Any = None) -> "Explanation":
    """Compute the Grad-CAM map of one image, and any attention maps, as `handful explain` does.

    Your own network needs a submodule whose output is `[N, C, H, W]`, and your own head must be
    differentiable.

    Args:
        model: A fitted classifier.
        image: A path, a Pillow image, an array, a tensor or the bytes of an image file.
        label: The class to explain. The default is the predicted one.

    Returns:
        `label` and `confidence`, and at the encoder's size `S` the tensors `image` `[3, S, S]`, `heat`
            `[S, S]` and `attention`.

    Example:
        ```python
        explanation = handful.heat_map(model, "new/a.jpg")
        print(explanation.label, explanation.heat.shape)
        ```
    """
    with _use_classifier(model) as fitted:
        from handful.explain.saliency import Explainer

        target_label = None if label is None else validate_label(label, 0)
        return Explainer(fitted).explain_image(convert_image(image), target_label)


def export_onnx(
    model: "Classifier", path: str | PathLike[str], *, int8: bool = False, check: Images = ()
) -> "Agreement":
    """Write a classifier as one ONNX file, as `handful export` does. It needs the extra `export`.

    The graph takes `images` `[N, 3, H, W]` in [0, 1], of any size. It returns `logits` and `probabilities`
    `[N, class_count]`, and `unknown` and `label` `[N]`. A file that disagrees with `model` is not written.

    Args:
        model: A fitted classifier. Your own network and head must support `torch.onnx.export`.
        path: The file to write, whose name ends in `.onnx`.
        int8: Whether to quantise the encoder's weights, for a quarter of the size.
        check: Images to compare the file and the classifier on, in addition to generated ones.

    Returns:
        The result of that comparison: `images`, `same_label` and `difference`.

    Example:
        ```python
        agreement = handful.export_onnx(model, "model.onnx", check="new/")
        print(agreement.same_label, "of", agreement.images)
        ```
    """
    with _use_classifier(model) as fitted:
        from handful.export.exporter import write_onnx

        return write_onnx(fitted, Path(path), int8, collect_images(check))


def load_onnx(path: str | PathLike[str]) -> "OnnxModel":
    """Open an exported classifier. It imports no PyTorch, and needs no plugin.

    Args:
        path: A file that [`export_onnx`][handful.export_onnx] wrote.

    Returns:
        An object with `classes`, whose `classify(images)` gives each image's `path`, `label`, `confidence`
            and `unknown`.

    Example:
        ```python
        print(handful.load_onnx("model.onnx").classify("new/"))
        ```
    """
    from handful.export.onnx_model import OnnxModel

    return OnnxModel(Path(path))


@contextmanager
def _use_classifier(classifier: "Classifier") -> Iterator["Model"]:
    """Yield the fitted model, under the classifier's progress setting and PyTorch's default state."""
    from handful._utils.torch_state import use_torch_defaults
    from handful.classifier.estimator import Classifier

    if not isinstance(classifier, Classifier):
        raise HandfulError(
            f"model must be a fitted Classifier, as from handful.load, got a {type(classifier).__name__}."
        )
    with show_progress(classifier.progress), use_torch_defaults():
        yield classifier.get_model()
