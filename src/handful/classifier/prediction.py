"""What a model says of one image. An exported model returns it too, so this module imports no PyTorch."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from handful.data.labels import Label
from handful.errors import UnreadableImageError

T = TypeVar("T")


@dataclass(frozen=True)
class BasePrediction:
    """The label of one image.

    Attributes:
        path: The image's path, or `image N` for one in memory.
        label: The most probable class, even for an unknown image.
        confidence: Its calibrated probability, given that the image is of a known class.
        unknown: Whether the image resembles none of the classes.
    """

    path: str
    label: Label
    confidence: float
    unknown: bool

    def to_row(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "label": self.label,
            "confidence": round(self.confidence, 4),
            "unknown": self.unknown,
        }


@dataclass(frozen=True)
class Prediction(BasePrediction):
    """What [`Classifier.classify`][handful.Classifier.classify] returns for each image.

    Attributes:
        path: The image's path, or `image N` for one in memory.
        label: The most probable class, even for an unknown image.
        confidence: Its calibrated probability, given that the image is of a known class.
        unknown: Whether the image resembles none of the classes.
        novelty: A score that is above 0 where `unknown` is true.
        probabilities: `[class_count]`, in the order of `classes_`.

    Example:
        ```python
        (prediction,) = model.classify("new/a.jpg")
        print("?" if prediction.unknown else prediction.label, prediction.confidence)
        ```
    """

    novelty: float
    probabilities: NDArray[np.float64] = field(repr=False, compare=False)


def raise_unreadable(results: Generator[T | UnreadableImageError, None, None]) -> Iterator[T]:
    """Yield `results` up to the first error, which is raised once the workers have stopped."""
    with closing(results):
        for result in results:
            if isinstance(result, UnreadableImageError):
                raise result
            yield result
