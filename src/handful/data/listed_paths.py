"""Resolution of the paths in a list, which other tools write without a directory or an extension."""

import os
import statistics
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import unquote

from handful.data.image_folder import is_image, search_images
from handful.data.splits import Split, parse_split
from handful.errors import HandfulError

_MAX_SEARCHED_ENTRIES = 200_000  # Beyond ten for each listed file.
_MAX_MATCHED_DEPTH = 4
_IMAGE_DIRECTORY_NAMES = {"image", "images", "img", "imgs", "photos"}
_LIST_DIRECTORY_NAMES = {"annotations", "csv", "labels", "lists", "meta", "metadata", "splits"}
_Matches = dict[Path, list[Path]]  # The files that one entry may mean, by the directory that it starts from.


def resolve_listed_path(directory: Path, entry: str) -> Path:
    path = directory / entry
    return directory / entry.replace("\\", "/") if "\\" in entry and not _is_file(path) else path


def resolve_listed_paths(
    list_path: Path, entries: Sequence[str], split: Split | None = None, is_prediction_list: bool = False
) -> tuple[list[Path], list[str]]:
    """Return the file of each of `entries`, and notes. They are relative to the list, if any of them is.

    Otherwise they are resolved from the working directory, which `predict` writes them for, and then by
    name below the list. `split` breaks a tie between directories.
    """
    paths = [resolve_listed_path(list_path.parent, entry) for entry in entries]
    is_beside_list = any(map(_is_file, paths))
    if is_prediction_list:
        _check_unambiguous(list_path, entries, paths)
    if not is_beside_list or is_prediction_list:
        min_count = max(sum(map(_is_file, paths)), 0 if is_prediction_list else len(paths) // 2)
        for directory in [Path(), *(list_path.absolute().parents if is_prediction_list else ())]:
            other_paths = [resolve_listed_path(directory, entry) for entry in entries]
            if sum(map(_is_file, other_paths)) > min_count:
                return other_paths, [f"The paths in {list_path} are read from {directory.absolute()}."]
    if not entries or (is_beside_list and all(is_image(path) or _is_file(path) for path in paths)):
        return paths, []
    return _search_by_name(list_path, entries, paths, split or parse_split(list_path.stem))


def _check_unambiguous(list_path: Path, entries: Sequence[str], paths: list[Path]) -> None:
    for entry, path in zip(entries, paths, strict=True):
        local_path = resolve_listed_path(Path(), entry)
        if _is_file(path) and _is_file(local_path) and not path.samefile(local_path):
            raise HandfulError(
                f"{list_path} may mean {path.absolute()} or {local_path.absolute()}. Move the list "
                "to the directory that `predict` ran in, and run this command there."
            )


def _search_by_name(
    list_path: Path, entries: Sequence[str], default_paths: list[Path], split: Split | None
) -> tuple[list[Path], list[str]]:
    is_in_list_directory = list_path.absolute().parent.name.lower() in _LIST_DIRECTORY_NAMES
    root = list_path.absolute().parent.parent if is_in_list_directory else list_path.parent
    matches = _match_entries(entries, search_images(root, _MAX_SEARCHED_ENTRIES + 10 * len(entries)))
    unmatched = [entry for entry in entries if not matches[entry]]
    if 2 * len(unmatched) > len(entries):
        return default_paths, [
            f"The files that {list_path} names, like '{unmatched[0]}', were sought in {root.absolute()} "
            "and its subdirectories. Put the list beside their directory, or write the full paths."
        ]
    counts = Counter(directory for match in matches.values() for directory in match)

    @cache
    def rank_directory(directory: Path) -> tuple[bool, ...]:
        has_split = bool(split) and split in map(parse_split, directory.parts[len(root.parts) :])
        return has_split, directory == list_path.parent, directory.name.lower() in _IMAGE_DIRECTORY_NAMES

    # A directory that is outranked for one entry holds other images under the same names, so it serves none.
    rejected_directories: set[Path] = set()
    for entry, entry_count in Counter(entries).items():
        if len(matches[entry]) > 1 and entry_count == 1:
            max_count = max(counts[directory] for directory in matches[entry])
            ranks = {path: (2 * counts[path] >= max_count, rank_directory(path)) for path in matches[entry]}
            best_rank = max(ranks.values())
            rejected_directories.update(directory for directory, rank in ranks.items() if rank < best_rank)
    paths = []
    for entry, default_path in zip(entries, default_paths, strict=True):
        files = sorted(
            file
            for directory in matches[entry].keys() - rejected_directories
            for file in matches[entry][directory]
        )
        if len(files) > 1 and not _is_file(default_path):
            raise HandfulError(
                f"'{entry}' in {list_path} may be {files[0]} or {files[1]}. Write its whole path in the list."
            )
        paths.append(files[0] if files and not _is_file(default_path) else default_path)
    if not (directories := sorted(counts.keys() - rejected_directories - {list_path.parent})):
        return paths, []
    suffix = " and other directories" * (len(directories) > 1)
    return paths, [f"The files that {list_path} names were found in {directories[0]}{suffix}."]


def _match_entries(entries: Sequence[str], files: Iterable[Path]) -> dict[str, _Matches]:
    """Return for each entry the files that end as it does, in as many components as most entries match."""
    index: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        parents = [part.casefold() for part in reversed(file.parent.parts[bool(file.anchor) :])]
        for name in {_normalize_name(file.name), _normalize_name(file.stem)}:
            for depth in range(min(len(parents), _MAX_MATCHED_DEPTH) + 1):
                index[(name, *parents[:depth])].append(file)
    keys = {entry: _split_entry(entry)[: _MAX_MATCHED_DEPTH + 1] for entry in entries}
    depths = {
        entry: max((depth for depth in range(len(key)) if key[: depth + 1] in index), default=0)
        for entry, key in keys.items()
    }
    modal_depth = statistics.mode(depths.values())
    matches: dict[str, _Matches] = {entry: defaultdict(list) for entry in entries}
    for entry, key in keys.items():
        # A unmatched a/1.jpg must not become b/1.jpg.
        depth = max(depths[entry], min(modal_depth, len(key) - 1))
        for file in index.get(key[: depth + 1], ()):
            matches[entry][file.parents[depth]].append(file)
    return matches


def _split_entry(entry: str) -> tuple[str, ...]:
    """Return the normalised components of a path or URL, the file's name first."""
    if "?d=" in entry or "://" in entry or entry.startswith("/data/upload/"):
        entry = unquote(entry.rpartition("?d=")[2].partition("?")[0])
    name, *parents = reversed(entry.replace("\\", "/").split("/"))
    return _normalize_name(name), *(part.casefold() for part in parents if part not in {".", ""})


def _normalize_name(name: str) -> str:
    """Ignore leading zeros, which spreadsheets drop, and the case and Unicode form of file systems."""
    return name.lstrip("0") if name.isdecimal() else unicodedata.normalize("NFC", name).casefold()


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  Unlike Path.is_file, it accepts any text.
