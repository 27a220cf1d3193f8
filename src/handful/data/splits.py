"""Detection of a data set's training, validation and test splits, and the choice among them."""

import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from functools import lru_cache
from typing import Literal, TypeVar

from handful.data.labels import LabelledImages, UnlabelledDataError

T = TypeVar("T")
Split = Literal["train", "val", "test", "unlabelled"]

SPLITS: tuple[Split, ...] = ("train", "val", "test")
_KEYWORDS: dict[Split, str] = {
    "train": "train|training|trainval",
    "val": "val|valid|validation|validate|dev",
    "test": "test|testing|eval|evaluation|holdout",
    "unlabelled": "pred|predict|predictions?|unlabell?ed",
}
_PATTERNS = {
    split: re.compile(f"(?:{keywords})(?:ing)?(?:sets?|data|dataset|images?|imgs?)?")
    for split, keywords in _KEYWORDS.items()
}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


@lru_cache(maxsize=256)  # A column repeats a few names.
def parse_split(name: str) -> Split | None:
    """Return the split that a word of `name` denotes, as in `seg_train` or `Testing Images`."""
    words = [name.lower(), *(word.lower() for word in _WORD.findall(name))]
    splits = [split for word in words for split, pattern in _PATTERNS.items() if pattern.fullmatch(word)]
    if set(splits) == {"train", "val"}:
        return "train"
    return splits[-1] if splits else None


def detect_splits(
    items: Iterable[T], get_names: Callable[[T], Iterable[str]], default: Split | None = None
) -> dict[Split, list[T]]:
    """Group directories, files or rows by split. The result is empty unless there are two splits or more.

    An item belongs to the first split that one of its names denotes, or else to `default`, if that is given.
    """
    items_by_split: dict[Split, list[T]] = defaultdict(list)
    for item in items:
        if split := next(filter(None, map(parse_split, get_names(item))), default):
            items_by_split[split].append(item)
    return dict(items_by_split) if len(items_by_split) > 1 else {}


def read_split(
    source: object, splits: Container[Split], held_out: bool, read_images: Callable[[Split], LabelledImages]
) -> tuple[Split, LabelledImages]:
    """Read the training split or, with `held_out`, the first of test and validation that has labels.

    A source with neither of those gives its training split.
    """
    held_out_splits: tuple[Split, ...] = ("test", "val") if held_out else ()
    failures: list[str] = []
    for split in [split for split in held_out_splits if split in splits] or ["train"]:
        if split not in splits:
            raise UnlabelledDataError(f"{source} is split, but has no training split. Pass the split to use.")
        try:
            data = read_images(split)
        except UnlabelledDataError as error:
            failures.append(str(error))
        else:
            data.notes[:0] = failures
            return split, data
    raise UnlabelledDataError("\n".join(failures))
