"""Directory trees, and the notes on their entries that are not read."""

import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from handful.data.decoding import IMAGE_SUFFIXES
from handful.data.labels import describe_omitted
from handful.errors import HandfulError

_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "thumbs.db", "desktop.ini"}
# Hidden entries in which programs store copies of images.
_IMAGE_COPY_PREFIXES = ("._", ".ipynb_checkpoints", ".thumb", ".trash", ".appledouble", ".cache", ".@__thumb")


@dataclass
class Directory:
    """The sorted entries of a directory, without system entries. Subdirectories are listed once, lazily."""

    path: Path
    ancestors: frozenset[Path]  # Resolved paths, its own included.
    subdirectories: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    hidden_entries: list[Path] = field(default_factory=list)

    @cached_property
    def children(self) -> list["Directory"]:
        """The subdirectories. Links are followed, except in cycles."""
        children = (list_directory(path, self.ancestors) for path in self.subdirectories)
        return [child for child in children if child.ancestors != self.ancestors]

    @cached_property
    def children_with_images(self) -> list["Directory"]:
        return [child for child in self.children if child.has_images]

    @property
    def has_images(self) -> bool:
        return any(map(is_image, self.files)) or bool(self.children_with_images)

    def walk_tree(self) -> Iterator["Directory"]:
        """Yield this directory and its descendants, depth first."""
        yield self
        for child in self.children:
            yield from child.walk_tree()

    def list_all_files(self) -> list[Path]:
        return [path for directory in self.walk_tree() for path in directory.files]

    def list_all_hidden(self) -> list[Path]:
        return [path for directory in self.walk_tree() for path in directory.hidden_entries]


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_directory(path: Path, ancestors: frozenset[Path] = frozenset()) -> Directory:
    directory = Directory(path, ancestors | {path.resolve()})
    try:
        with os.scandir(path) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                name = entry.name.lower()
                if name not in _SYSTEM_NAMES and not name.startswith(_IMAGE_COPY_PREFIXES):
                    visible = directory.subdirectories if _is_directory(entry) else directory.files
                    (directory.hidden_entries if name.startswith(".") else visible).append(path / entry.name)
    except OSError as error:
        raise HandfulError(f"Cannot read the directory {path}: {error.strerror}.") from error
    return directory


def search_images(directory: Path, max_entry_count: int) -> Iterator[Path]:
    """Yield the image files below `directory`, breadth first, until `max_entry_count` entries are seen."""
    queue, visited = deque([directory]), set()
    while queue and max_entry_count > 0:
        if (real_path := queue[0].resolve()) in visited or not os.access(real_path, os.R_OK | os.X_OK):
            queue.popleft()
            continue
        visited.add(real_path)
        listing = list_directory(queue.popleft())
        queue += listing.subdirectories
        max_entry_count -= len(listing.files) + 10 * len(listing.subdirectories)
        yield from filter(is_image, listing.files)


def describe_unread(files: list[Path], hidden_entries: list[Path]) -> list[str]:
    """Return notes on `files` that are not read, and on the `hidden_entries` that are or hold images."""
    is_dangling = {path: not os.path.exists(path) for path in files}  # noqa: PTH110
    return [
        *describe_omitted([path for path in files if is_dangling[path]], "dangling link(s)"),
        *describe_omitted(
            [path for path in files if not is_dangling[path]], "file(s) with no image extension"
        ),
        *describe_omitted(
            [path for path in hidden_entries if _contains_images(path)],
            "hidden image(s) or directory(ies) of images",
        ),
    ]


def _contains_images(path: Path) -> bool:
    if os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK):  # noqa: PTH112
        return next(search_images(path, 100), None) is not None
    return is_image(path)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link to itself.
        return False
