"""The `handful` command: its subcommands, the `--plugin` option, and exit statuses."""

import functools
import gc
import inspect
import io
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from handful._utils.progress import show_progress
from handful.cli.add import add
from handful.cli.demo import demo
from handful.cli.evaluate import evaluate
from handful.cli.explain import explain
from handful.cli.export import export
from handful.cli.fit import fit
from handful.cli.info import info
from handful.cli.options import set_parameters
from handful.cli.output import print_library_warnings, print_result, print_warning
from handful.cli.predict import predict
from handful.cli.remove import remove
from handful.cli.report import report
from handful.cli.reproduce import reproduce
from handful.cli.serve import serve
from handful.cli.sweep import sweep
from handful.cli.train import train
from handful.errors import HandfulError
from handful.version import __version__

_COMMANDS: tuple[Callable[..., None], ...] = (
    *(demo, fit, predict, add, remove, info),
    *(report, explain, export, serve),
    *(train, evaluate, sweep, reproduce),
)
# The library's phrases for a component that is not registered, and their wording on the command line.
_PLUGIN_HINTS = {
    "that file as a plugin": "that file with --plugin FILE",
    "nor a registered backbone": "nor a backbone registered with --plugin FILE",
}
_RESUMABLE_COMMANDS = {"train", "reproduce"}
_INTERRUPTED_STATUS = 130  # Typer's exit status for Ctrl-C.

Plugins = Annotated[
    list[Path] | None,
    typer.Option(
        "--plugin",
        metavar="FILE",
        help="A Python file that registers heads, backbones or losses. Repeatable.",
    ),
]

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reject a repeated single-valued option, of which the parser would keep only the last value."""
        for option, count in Counter[Any](self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not (option.multiple or option.is_flag):
                raise HandfulError(
                    f"{max(option.opts, key=len)} takes one value, but is given {count} times."
                )
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        """Load the plugins, then run the command with flags in the library's errors and warnings."""
        ctx.ensure_object(dict)["command"] = self.name
        try:
            with print_library_warnings(self.substitute_flags):
                for path in (*(ctx.parent.params["plugins"] or ()), *(ctx.params.pop("plugins") or ())):
                    from handful.plugins import load_plugin  # Too slow an import for `--help`.

                    load_plugin(path)
                return super().invoke(ctx)
        except HandfulError as error:
            raise HandfulError(self.substitute_flags(str(error))) from error

    def substitute_flags(self, message: str) -> str:
        """Replace each `name` or `name=True` in backticks with this command's flag of that name."""
        flags = {
            flag[2:].replace("-", "_"): flag
            for option in self.params
            for flag in option.opts
            if flag.startswith("--")
        }
        for phrase, replacement in _PLUGIN_HINTS.items():
            message = message.replace(phrase, replacement)
        return re.sub(r"`(\w+)(?:=True)?`", lambda match: flags.get(match[1], match[0]), message)


def _add_plugin_option(command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with the option `--plugin`, which `_Command.invoke` consumes."""

    @functools.wraps(command)
    def run_command(plugins: None = None, **values: Any) -> None:
        command(**values)

    option = inspect.Parameter("plugins", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Plugins)
    return set_parameters(run_command, [*inspect.signature(command).parameters.values(), option])


for _command in _COMMANDS:
    app.command(cls=_Command)(_add_plugin_option(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print_result(f"handful {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
    plugins: Plugins = None,
) -> None:
    """Robust image classifiers from a handful of examples."""


def run(arguments: list[str]) -> None:
    """Run a command, and exit with its status."""
    invocation: dict[str, str] = {}
    try:
        with show_progress():
            app(arguments, prog_name="handful", obj=invocation)
    except HandfulError as error:
        print_warning(*f"Error: {error}".split("\n"))
        sys.exit(2)
    except OSError as error:
        print_warning(f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
        sys.exit(2)
    except MemoryError:
        print_warning("Error: Out of memory.")
        sys.exit(2)
    except SystemExit as system_exit:
        if system_exit.code == _INTERRUPTED_STATUS:
            is_resumable = invocation.get("command") in _RESUMABLE_COMMANDS
            print_warning("Interrupted. The same command resumes it." if is_resumable else "Interrupted.")
        raise


def main() -> None:
    gc.set_threshold(200_000)  # Importing torch otherwise triggers many full collections.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        run(sys.argv[1:])
    finally:
        gc.freeze()  # So does the interpreter's shutdown.
