"""Generate commands.md from the commands' help text. Run it after changing an option."""

from pathlib import Path

import typer.main

from handful.cli.main import app

INTRODUCTION = """# Commands

`handful COMMAND --help` prints the same text, from which `docs/write_commands.py` generates this page.
Results go to standard output. Progress and warnings go to standard error.

Every command takes `--plugin FILE`, before or after its name. That runs a Python file which registers
[your own heads, backbones or losses](own-components.md). Repeat the option for several files.

| Exit status | Meaning |
| --- | --- |
| 0 | Success |
| 1 | `predict` could not read some files, and labelled the rest |
| 2 | Invalid arguments, bad input or another [failure](limits.md#when-something-fails), with one message |
| 130 | Interrupted by Ctrl-C |
| 141 | The output pipe of `predict` was closed, as by `head` |

| Environment variable | Meaning |
| --- | --- |
| `HANDFUL_CACHE` | The [cache](datasets.md#the-cache) directory |
| `HANDFUL_DEVICE`, `HANDFUL_PRECISION`, `OMP_NUM_THREADS` | The [hardware](classifiers.md#hardware) to use |
"""
COMMANDS_BY_GUIDE = {
    "tutorial-classifier": ["demo"],
    "classifiers": ["fit", "predict", "add", "remove", "info"],
    "report": ["report", "explain"],
    "export": ["export"],
    "serving": ["serve"],
    "training": ["train"],
    "evaluation": ["evaluate", "sweep"],
    "reproducing": ["reproduce"],
}


def format_parameter_row(parameter):
    description, _, default = parameter.help.removesuffix("]").partition(" [default: ")
    if parameter.required:
        default = "required"
    elif not default and parameter.default is not None and parameter.default is not False:
        default = parameter.default
    flags = ", ".join(parameter.opts) if parameter.param_type_name == "option" else None
    return f"| `{' '.join(filter(None, [flags, parameter.metavar]))}` | {default} | {description} |"


def format_command_section(name, command):
    guide = next(guide for guide, names in COMMANDS_BY_GUIDE.items() if name in names)
    lines = [f"## {name}", "", f"{command.help} [Guide]({guide}.md).", ""]
    lines += ["| Argument | Default | Meaning |", "| --- | --- | --- |"]
    lines += [
        format_parameter_row(parameter) for parameter in command.params if "--plugin" not in parameter.opts
    ]
    return "\n".join(lines) + "\n"


def build_page():
    commands = typer.main.get_command(app).commands
    return "\n".join([INTRODUCTION, *(format_command_section(*item) for item in commands.items())])


if __name__ == "__main__":
    Path(__file__).with_name("commands.md").write_text(build_page(), "utf-8")
