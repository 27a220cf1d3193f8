"""Labelled images, and the validation and comparison of labels, which keep their given type."""

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from handful.data.decoding import ImageInput
from handful.errors import HandfulError

Label: TypeAlias = str | int | float | bool

MAX_CLASSES = 10_000


class UnlabelledDataError(HandfulError):
    """A source has no labelled image."""


@dataclass
class LabelledImages:
    images: list[ImageInput] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)  # Text, unless a Python caller gives numbers.
    # Empty, or for each image the name of the object that it shows, if that is known.
    groups: list[Any] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Warning messages about choices made while reading.

    def extend(self, other: "LabelledImages") -> None:
        if self.groups or other.groups:
            self.groups = [
                *(self.groups or [None] * len(self.images)),
                *(other.groups or [None] * len(other.images)),
            ]
        self.images += other.images
        self.labels += other.labels
        self.notes += other.notes


def validate_label(label: Any, index: int) -> Label:
    """Return the Python value of a label that may be a NumPy or PyTorch scalar."""
    value = _unwrap_scalar(label)
    if not isinstance(value, Label) or value != value or value == "":
        raise HandfulError(f"labels[{index}] must be text or a number, got {label!r}.")
    return value


def validate_group(group: Any, index: int) -> Label | None:
    """Return a group's Python value, or None for the missing values None, NaN and the empty string."""
    value = _unwrap_scalar(group)
    if value is not None and not isinstance(value, Label):
        raise HandfulError(f"groups[{index}] must be text, a number or None, got {group!r}.")
    return None if value != value or value == "" else value


def _unwrap_scalar(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value


def normalize_label(label: Label) -> str:
    """Return a key for comparing labels: macOS stores accents decomposed, and a shell passes only text."""
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return unicodedata.normalize("NFC", str(label))


def sort_classes(labels: Iterable[Label]) -> list[Label]:
    """Return the distinct labels, each as it first occurs."""
    distinct: dict[str, Label] = {}
    for label in labels:
        distinct.setdefault(normalize_label(label), label)
    return sorted(distinct.values(), key=lambda label: (isinstance(label, str), label))


def check_classes(labels: Sequence[Label]) -> None:
    """Raise an error unless `labels` hold from two to MAX_CLASSES classes."""
    classes = sort_classes(labels)
    if len(classes) < 2:
        content = f"only one class, '{classes[0]}'" if classes else "no images"
        raise HandfulError(f"A classifier needs at least two classes, and the examples have {content}.")
    check_class_limit(classes)


def check_class_limit(labels: Sequence[Label], existing_classes: Sequence[Label] = ()) -> None:
    class_count = len(set(map(normalize_label, [*existing_classes, *labels])))
    if class_count > max(MAX_CLASSES, len(existing_classes)):
        raise HandfulError(f"labels must contain at most {MAX_CLASSES:,} classes, got {class_count:,}.")


def describe_omitted(items: Sequence[object], description: str) -> list[str]:
    """Return a note that counts `items` and names the first, or no note if there are none."""
    return [f"Left out {len(items)} {description}, like {items[0]}."] if items else []
