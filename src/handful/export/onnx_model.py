"""Inference with an exported file. It imports no PyTorch, which would take most of a short command's time."""

import json
from collections.abc import Generator, Iterable, Sized
from contextlib import closing
from pathlib import Path

import numpy as np

from handful import defaults
from handful._utils.parallel import map_in_threads
from handful._utils.progress import track_progress
from handful.classifier.prediction import BasePrediction, raise_unreadable
from handful.data.decoding import ImageInput, get_image_name, try_decode_image
from handful.data.in_memory import Images, iterate_images
from handful.data.intensity import IntensityScale
from handful.data.labels import Label
from handful.errors import HandfulError, UnreadableImageError, require_extra
from handful.export import INPUT_NAME


class OnnxModel:
    """An exported classifier on ONNX Runtime: the result of [`load_onnx`][handful.load_onnx].

    Args:
        path: A file that `export_onnx` wrote.

    Attributes:
        classes: The class labels, in the order of the file's `logits` and `probabilities`.
        size: The encoder's input size in pixels.

    Example:
        ```python
        for prediction in handful.load_onnx("model.onnx").classify("new/"):
            print(prediction.path, prediction.label, prediction.confidence, prediction.unknown)
        ```
    """

    def __init__(self, path: Path) -> None:
        with require_extra("export"):
            import onnxruntime

        if not path.is_file():
            raise HandfulError(f"{path} does not exist.")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # Images run in parallel instead.
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.classes: list[Label] = json.loads(metadata["classes"])
            self.size = int(metadata["size"])
            stored_scale = json.loads(metadata.get("intensity_scale", "null"))
            self._intensity_scale = stored_scale and IntensityScale(*stored_scale)
            if not 1 <= self.size <= defaults.MAX_IMAGE_SIZE:
                raise ValueError(f"size is {self.size}")
        except Exception as error:  # The runtime's errors share no other type.
            raise HandfulError(f"{path} is damaged, cut short or not from `handful export`.") from error

    def classify(self, images: Images) -> list[BasePrediction]:
        """Return each image's `path`, `label`, `confidence` and `unknown`.

        Args:
            images: Anything that [`Classifier.predict`][handful.Classifier.predict] takes. An unreadable
                one raises `UnreadableImageError`.
        """
        return list(raise_unreadable(self.predict(iterate_images(images))))

    def predict(
        self, images: Iterable[ImageInput]
    ) -> Generator[BasePrediction | UnreadableImageError, None, None]:
        """Yield one result for each image, in order, as soon as it is ready."""
        with closing(map_in_threads(self._predict_image, enumerate(images))) as results:
            yield from track_progress(
                results, "Labelling", len(images) if isinstance(images, Sized) else None
            )

    def _predict_image(self, indexed_image: tuple[int, ImageInput]) -> BasePrediction | UnreadableImageError:
        index, image = indexed_image
        pixels = try_decode_image(image, self.size, index, self._intensity_scale)
        if isinstance(pixels, UnreadableImageError):
            return pixels
        batch = pixels.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255
        (probabilities,), (unknown,) = self._session.run(["probabilities", "unknown"], {INPUT_NAME: batch})
        label, confidence = self.classes[probabilities.argmax()], float(probabilities.max())
        return BasePrediction(get_image_name(image, index), label, confidence, bool(unknown))
