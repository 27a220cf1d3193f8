"""Errors and warnings for the user, and the formatting of their messages."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class HandfulError(ValueError):
    """An invalid call or invalid input. It is a `ValueError`, whose message names the cause.

    The command line prints the message, and exits with status 2.

    Example:
        ```python
        try:
            model = handful.load("model.safetensors")
        except handful.HandfulError as error:
            print(error)
        ```
    """


class UnwritableError(HandfulError):
    """A path cannot be written: its disk is full, or it is read-only or not a regular file."""


class HandfulWarning(UserWarning):
    """A choice that handful made, such as omitting a file or reading one split. It is a `UserWarning`.

    The command line prints the message to standard error.

    Example:
        ```python
        warnings.simplefilter("error", handful.HandfulWarning)  # Fail if any input is omitted.
        ```
    """


class UnreadableImageError(HandfulError):
    """One image cannot be decoded. `Classifier.predict` raises it, and `Classifier.stream` yields it.

    Args:
        name: The image's path or, for an image in memory, its index, as in "image 3".
        reason: The cause, such as "the file is empty".

    Example:
        ```python
        for result in model.stream("new/"):
            if isinstance(result, handful.UnreadableImageError):
                print(result.name, result.reason)
        ```
    """

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


class UnreadableImagesError(HandfulError):
    """Some of the images that are needed together cannot be decoded."""


@contextmanager
def suggest_skipping() -> Iterator[None]:
    """Add the option for skipping unreadable images to the error that names them."""
    try:
        yield
    except UnreadableImagesError as error:
        raise HandfulError(f"{error}\nTo go on without them, pass `skip_unreadable=True`.") from None


def emit_warnings(*messages: str) -> None:
    """Issue a HandfulWarning for each of `messages`."""
    for message in messages:
        warnings.warn(message, HandfulWarning, stacklevel=3)


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Report a failed import in the block as the missing extra `name`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise HandfulError(
            f"That needs the package {error.name}. In handful's directory, run: pip install '.[{name}]'"
        ) from error


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the nearest of `choices`, or an empty string."""
    matches = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


def format_lines(lines: Iterable[object]) -> str:
    return "".join(f"\n  {line}" for line in lines)


def format_list(items: Sequence[object], max_count: int = 20) -> str:
    suffix = f" and {len(items) - max_count} more" if len(items) > max_count else ""
    return ", ".join(map(str, items[:max_count])) + suffix
