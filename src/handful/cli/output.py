"""Writing to the standard streams, with users' text escaped, and to the files that commands write."""

import errno
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from handful._utils import filesystem
from handful._utils.file_kinds import FileKind
from handful.errors import HandfulError, HandfulWarning, UnwritableError

if TYPE_CHECKING:
    from handful.classifier.model import Model

# Control characters, text direction overrides and the bytes of names that are not UTF-8.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_CLOSED_PIPE_STATUS = 141  # What a shell reports for SIGPIPE.


def print_result(*lines: str) -> None:
    """Print to standard output. A closed pipe is no error, since the command may have a file to write."""
    with handle_stdout_errors(exit_on_closed_pipe=False):
        for line in lines:
            print(escape_unprintable(line))


def print_warning(*lines: str) -> None:
    """Print to standard error. The command continues if that fails."""
    try:
        for line in lines:
            print(escape_unprintable(line), file=sys.stderr, flush=True)
    except OSError:
        _redirect_to_null(sys.stderr)


def escape_unprintable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def handle_stdout_errors(exit_on_closed_pipe: bool = True) -> Iterator[None]:
    """Flush standard output after the block, and handle a closed pipe without a message."""
    try:
        yield
        sys.stdout.flush()
    except OSError as error:
        _redirect_to_null(sys.stdout)
        # Windows reports a closed pipe as EINVAL.
        if not (isinstance(error, BrokenPipeError) or error.errno == errno.EINVAL):
            raise UnwritableError(f"Cannot write the results: {error.strerror}.") from error
        if exit_on_closed_pipe:
            sys.exit(_CLOSED_PIPE_STATUS)


@contextmanager
def print_library_warnings(format_message: Callable[[str], str]) -> Iterator[None]:
    """Print each distinct HandfulWarning as a plain line, and ignore Pillow's on metadata and sizes."""
    with warnings.catch_warnings():
        show_other_warning, printed_messages = warnings.showwarning, set()

        def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
            if category is not HandfulWarning:
                show_other_warning(message, category, *args, **kwargs)
            elif str(message) not in printed_messages:
                printed_messages.add(str(message))
                print_warning(format_message(str(message)))

        warnings.showwarning = show_warning
        warnings.simplefilter("always", HandfulWarning)
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def check_output(output: Path, kind: FileKind, *inputs: Path | None) -> None:
    """Fail before the work if `output` is unwritable, one of `inputs`, or a file of another kind."""
    if output.exists() and any(output.samefile(path) for path in inputs if path and path.exists()):
        raise HandfulError(f"Writing {output} would destroy an input of this command. Choose another name.")
    filesystem.check_writable(output, kind)


@contextmanager
def load_for_update(path: Path) -> Iterator["Model"]:
    """Load the model at `path`, and hold its file lock during the block."""
    if not path.exists():
        raise HandfulError(f"{path} does not exist.")
    with filesystem.lock_file(path):
        from handful.classifier.serialization import load_model

        yield load_model(path)


def save_and_summarize(model: "Model", path: Path) -> None:
    from handful.classifier.serialization import save_model
    from handful.classifier.summary import format_summary

    save_model(model, path)
    print_result(
        *format_summary(model.summary, model.support_set), f"Head: {model.head.name}", f"Saved {path}"
    )


def _redirect_to_null(stream: TextIO) -> None:
    """Without this, Python retries the write at exit and prints a second error."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
