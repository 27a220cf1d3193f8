"""The manual's examples run, its links and code names exist, and the public API has complete docstrings.

The examples run page by page, with small data sets, a tiny encoder and short budgets.
"""

import inspect
import pkgutil
import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import pytest
import typer.main
from image_generation import write_image_dataset
from PIL import Image
from serving import start_server

import handful
from handful.cli.main import app
from handful.datasets import opening
from handful.datasets.benchmarks import BENCHMARKS
from handful.encoders import factory, files
from handful.training import callbacks, recipe

REPOSITORY_ROOT = Path(__file__).parents[1]
DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
PAGE_PATHS = [
    *(REPOSITORY_ROOT / name for name in ("README.md", "CHANGELOG.md", "encoders/README.md")),
    *sorted(DOCS_DIRECTORY.glob("*.md")),
]
# The commands of results.md need real data sets, and own-components.md has its own test.
UNEXECUTED_PAGE_NAMES = {"results.md", "own-components.md"}
PUBLIC_MEMBERS_BY_CLASS = runpy.run_path(str(DOCS_DIRECTORY / "site_hooks.py"))["PUBLIC_MEMBERS_BY_CLASS"]
COMMANDS = typer.main.get_command(app).commands
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
BENCHMARK_NAMES = ("cifar-fs", "mini-imagenet")
IMAGES_PER_CLASS = 20
SHORT_RUN_OPTIONS = "--steps 2 --set validation.count=0"
BUDGET_OPTIONS_BY_COMMAND = {
    "train": SHORT_RUN_OPTIONS,
    "reproduce": f"{SHORT_RUN_OPTIONS} --episodes 1 --set network.backbone=conv4 --set network.size=16",
    "evaluate": "--episodes 1 --queries 1 --steps 2",
    "sweep": "--episodes 1 --queries 1",
    "report": "--attacked 1",
}


def format_page_name(page_path):
    return str(page_path.relative_to(REPOSITORY_ROOT))


def parse_shell_commands(script):
    """Yield each command's arguments, without any launcher before `handful`."""
    for line in re.split(r"\n|&&", script.replace("\\\n", " ")):
        arguments = [token.removeprefix(".venv/bin/") for token in shlex.split(line, comments=True)]
        yield arguments[arguments.index("handful") :] if "handful" in arguments else arguments


def reduce_budget(arguments):
    """Return a command's `arguments` with its budget options replaced by BUDGET_OPTIONS_BY_COMMAND."""
    budget_options = BUDGET_OPTIONS_BY_COMMAND.get(arguments[0], "")
    replaced_flags = "|".join(["--minutes", *re.findall(r"--(?!set)\w+", budget_options)])
    command_line = re.sub(rf" ({replaced_flags}) \d+", "", shlex.join(arguments))
    return shlex.split(f"{command_line} {budget_options}")


def list_anchors(page_path):
    if page_path.name == "reference.md":
        return [f"handful.{name}" for name in handful.__all__]
    headings = re.findall(r"^#+ (.*)", page_path.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_documented_methods(public_class):
    """Return the names of the methods that the Python reference shows for `public_class`."""
    names = PUBLIC_MEMBERS_BY_CLASS.get(public_class.__name__, vars(public_class))
    members = {name: getattr(public_class, name) for name in names if not name.startswith("_")}
    return [
        name
        for name, member in members.items()
        if inspect.isroutine(member) and member.__doc__ and member.__module__.startswith("handful.")
    ]


def list_undocumented_parameters(public_object):
    """Return the public parameters that have no `name:` entry in the docstring."""
    function = public_object.__init__ if inspect.isclass(public_object) else public_object
    if not getattr(function, "__module__", "").startswith("handful."):  # Inherited from another library.
        return []
    names = [name for name in inspect.signature(function).parameters if name != "self" and name[0] != "_"]
    return [name for name in names if not re.search(rf"(?m)^ +\**{name}:", public_object.__doc__ or "")]


@pytest.fixture(scope="module")
def input_directory(encoder_config, tmp_path_factory):
    """The files that the examples refer to."""
    directory = tmp_path_factory.mktemp("inputs")
    write_image_dataset(directory / "photos", dict.fromkeys(["scratch", "dent", "stain"], 3))
    for image_path in directory.glob("photos/*/*"):
        class_directory = directory / "other-photos" / image_path.parent.name
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.open(image_path).rotate(90).save(class_directory / image_path.name)
    write_image_dataset(directory, {"rust-photos": 2}, seed=2, suffix="jpg")
    rust_paths = sorted(directory.glob("rust-photos/*"))
    (directory / "new").mkdir()
    for index, name in enumerate(["new/a.jpg", "new/b.jpg", "photo.jpg", "rust1.jpg", "rust2.jpg"]):
        shutil.copy(rust_paths[index % 2], directory / name)
    handful.Classifier(**encoder_config).fit(directory / "photos").save(directory / "model.safetensors")
    return directory


@pytest.fixture(scope="module")
def benchmark_directory(tmp_path_factory):
    class_names = sorted(name for benchmark in BENCHMARK_NAMES for name in BENCHMARKS[benchmark].all_classes)
    directory = tmp_path_factory.mktemp("benchmarks")
    return write_image_dataset(directory, dict.fromkeys(class_names, IMAGES_PER_CLASS), size=8)


@pytest.fixture
def example_environment(input_directory, benchmark_directory, encoder_config, tmp_path, monkeypatch):
    """A working directory with the examples' files, and patches that replace downloads and long runs."""
    monkeypatch.chdir(shutil.copytree(input_directory, tmp_path / "work"))
    Path("DIR").symlink_to(benchmark_directory)
    Path("encoders").symlink_to(REPOSITORY_ROOT / "encoders")
    Path("RUN").mkdir()
    shutil.copy("model.safetensors", "RUN/encoder.safetensors")
    for name in BENCHMARK_NAMES:
        monkeypatch.setitem(BENCHMARKS, name, replace(BENCHMARKS[name], per_class=IMAGES_PER_CLASS, size=16))
    monkeypatch.setattr(opening, "download_archive", lambda *_: benchmark_directory)
    load_pretrained = factory.load_pretrained

    def load_tiny_encoder(name, weights=None, size=None):
        factory._get_timm_config(name)  # Raises an error if `name` is not a timm model.
        return load_pretrained(*encoder_config.values())

    for module in (files, factory):
        monkeypatch.setattr(module, "load_pretrained", load_tiny_encoder)
    monkeypatch.setattr(recipe.Recipe, "count_steps", lambda *_: 2)
    monkeypatch.setattr(callbacks, "_MAX_VALIDATION_IMAGES", 1)


@pytest.mark.parametrize(
    "page_path",
    [
        path
        for path in PAGE_PATHS
        if re.search("```(sh|python|toml)", path.read_text("utf-8"))
        and path.name not in UNEXECUTED_PAGE_NAMES
    ],
    ids=format_page_name,
)
@pytest.mark.usefixtures("example_environment")
def test_page_examples_run(page_path, cli):
    namespace = {}
    with ExitStack() as servers:
        for language, code in CODE_BLOCK.findall(page_path.read_text("utf-8")):
            if language == "python":
                exec(compile(code, format_page_name(page_path), "exec"), namespace)
            elif language == "toml":
                file_name_match = re.match(r"# (\S+)\n", code)
                recipe_path = Path(file_name_match[1] if file_name_match else "recipe.toml")
                recipe_path.write_text(code, "utf-8")
                assert handful.load_recipe(recipe_path).active_stages
            for arguments in parse_shell_commands(code) if language == "sh" else ():
                if arguments[:2] == ["handful", "serve"] and arguments[2:]:
                    server = servers.enter_context(start_server(Path.cwd(), *arguments[2:]))
                    assert server.send_request("GET", "/health")[1]["ready"]
                elif arguments[:1] == ["curl"] and shutil.which("curl"):
                    command = [argument.replace(":8470/", f":{server.port}/") for argument in arguments]
                    assert b'"label"' in subprocess.check_output([*command, "--silent", "--noproxy", "*"])
                elif arguments[:1] == ["handful"] and arguments[1] != "serve":
                    result = cli(*reduce_budget(arguments[1:]))
                    assert (result.status, bool(result.stdout)) == (0, True), (arguments, result.stderr)


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=format_page_name)
def test_page_refers_to_existing_options_links_and_files(page_path):
    text = page_path.read_text("utf-8")
    prose = CODE_BLOCK.sub("", text)
    scripts = [code for language, code in CODE_BLOCK.findall(text) if language == "sh"]
    scripts += re.findall(r"`(handful [a-z][^`\n]*)`", prose)
    for arguments in parse_shell_commands("\n".join(scripts)):
        if arguments[:1] == ["handful"]:
            command = next(COMMANDS[argument] for argument in arguments if argument in COMMANDS)
            valid_flags = {flag for parameter in command.params for flag in parameter.opts}
            assert {argument for argument in arguments if argument.startswith("-")} <= valid_flags, arguments
    for relative_path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target_path = page_path.parent / relative_path if relative_path else page_path
        assert target_path.exists()
        assert not anchor or anchor in list_anchors(target_path)
    for relative_path in re.findall(r"(?:benchmarks|docs|tests)/\w+\.py", text):
        assert (REPOSITORY_ROOT / relative_path).exists()


@pytest.mark.parametrize("page_name", ["api.md", "development.md", "equations.md"])
def test_code_names_in_page_resolve(page_name):
    text = (DOCS_DIRECTORY / page_name).read_text("utf-8")
    packages = "|".join(module.name for module in pkgutil.iter_modules(handful.__path__) if module.ispkg)
    names = re.findall(rf"`(?:handful\.)?((?:{packages})\.[\w.]+)`", text)
    assert len([pkgutil.resolve_name(f"handful.{name}") for name in names]) > 5


def test_commands_page_matches_help_text():
    expected_text = runpy.run_path(str(DOCS_DIRECTORY / "write_commands.py"))["build_page"]()
    assert (DOCS_DIRECTORY / "commands.md").read_text("utf-8") == expected_text, "Run docs/write_commands.py."


@pytest.mark.parametrize("name", [name for name in handful.__all__ if name != "__version__"])
def test_public_docstrings_have_parameters_and_example(name):
    """A method needs no example of its own if the example of its class calls or defines it."""
    public_object, omissions = getattr(handful, name), []
    example = (public_object.__doc__ or "").partition("Example:")[2]
    method_names = list_documented_methods(public_object) if inspect.isclass(public_object) else []
    for member in (public_object, *(getattr(public_object, method_name) for method_name in method_names)):
        omissions += [f"{member.__qualname__}: {name}" for name in list_undocumented_parameters(member)]
        is_in_class_example = re.search(rf"(\.|def ){member.__name__}\(", example)
        if "Example:" not in (member.__doc__ or "") and not is_in_class_example:
            omissions.append(f"{member.__qualname__}: Example")
    assert not omissions, ", ".join(omissions)
