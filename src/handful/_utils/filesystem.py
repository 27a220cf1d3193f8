"""Atomic writes, file locks, temporary paths and the cache directory."""

import os
import platform
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import getpid
from pathlib import Path

import platformdirs
import psutil

from handful._utils.file_kinds import FileKind
from handful.errors import HandfulError, UnwritableError

_HOST_ID = f"{zlib.crc32(platform.node().encode()):08x}"
_TEMPORARY_NAME = re.compile(r"\.handful-(?:([0-9a-f]{8})-(\d{1,9})-)?[0-9a-f]{32}\.part")
_STALE_AGE_SECONDS = 7 * 24 * 3600  # For another host's files, whose process cannot be queried.


def check_writable(path: Path, kind: FileKind | None = None) -> None:
    """Create the parent of `path`, and fail early if `path` is unwritable or a file of another `kind`."""
    with wrap_write_errors(path):
        if path.exists() and not path.is_file():
            file_type = "a directory" if path.is_dir() else "a device or a pipe"
            raise UnwritableError(f"Cannot write {path}: it is {file_type}. Give a file name.")
        if path.exists() and not os.access(path, os.W_OK):  # A rename would ignore that.
            raise UnwritableError(f"Cannot write {path}: it is read-only.")
        if kind and path.exists() and path.stat().st_size and not kind.matches(path):
            raise HandfulError(
                f"Writing {path} would destroy a file that is not {kind.description}. "
                "Choose another name, or delete that file."
            )
        if parent_file := next((parent for parent in path.parents if parent.is_file()), None):
            raise UnwritableError(f"Cannot write {path}: {parent_file} is a file, not a directory.")
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        # On Windows, tempfile retries without end in a directory that denies writing.
        with create_temporary_path(path.resolve().parent) as probe_path:
            probe_path.touch(exist_ok=False)


@contextmanager
def open_atomic_writer(path: Path, kind: FileKind) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` when the block ends without an error."""
    check_writable(path, kind)
    target = path.resolve()
    with wrap_write_errors(path), create_temporary_path(target.parent) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as stream:
            os.fsync(stream.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        # An update that has read the old file must not overwrite this one.
        with lock_file(path) if _get_lock_path(path).exists() else nullcontext():
            temporary_path.replace(target)


@contextmanager
def lock_file(path: Path, wait: bool = True) -> Iterator[None]:
    """Exclude other processes and threads from updating `path`, so that no update is lost."""
    from filelock import FileLock, Timeout

    check_writable(path)
    lock = FileLock(_get_lock_path(path), is_singleton=True)  # So that its holder may acquire it again.
    with wrap_write_errors(path):
        try:
            lock.acquire(blocking=wait)
        except Timeout as error:
            raise HandfulError(f"Another process is writing {path}.") from error
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            # A waiting process sees that its file is unlinked, and retries. On Windows, `release` deletes it.
            with suppress(OSError):
                _get_lock_path(path).unlink()
        lock.release()


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Add `path` to a write error in the block, since the system's message often lacks it."""
    try:
        yield
    except OSError as error:
        raise UnwritableError(f"Cannot write {path}: {error.strerror or error}.") from error


@contextmanager
def create_temporary_path(directory: Path) -> Iterator[Path]:
    """Yield an unused path in `directory`, after deleting the temporary paths of terminated processes."""
    for path in directory.glob(".handful-*.part"):
        with suppress(OSError):
            if _is_stale(path):
                _remove_path(path)
    path = directory / f".handful-{_HOST_ID}-{getpid()}-{uuid.uuid4().hex}.part"
    try:
        yield path
    finally:
        _remove_path(path)


def get_cache_directory() -> Path:
    return Path(os.environ.get("HANDFUL_CACHE") or platformdirs.user_cache_dir("handful"))


@contextmanager
def wrap_cache_errors() -> Iterator[None]:
    """Add advice to a write error in the block, since the user did not choose the cache's path."""
    try:
        yield
    except UnwritableError as error:
        raise UnwritableError(f"{error} Set HANDFUL_CACHE to put the cache in another directory.") from error


def _get_lock_path(path: Path) -> Path:
    return path.resolve().with_name(f".{path.resolve().name}.lock")


def _is_stale(path: Path) -> bool:
    if not (match := _TEMPORARY_NAME.fullmatch(path.name)):
        return False
    has_terminated = match[1] == _HOST_ID and not psutil.pid_exists(int(match[2]))
    return has_terminated or time.time() - path.stat().st_mtime > _STALE_AGE_SECONDS


def _remove_path(path: Path) -> None:
    with suppress(OSError):  # It may not exist, and this error must not mask an earlier one.
        shutil.rmtree(path) if path.is_dir() else path.unlink()
