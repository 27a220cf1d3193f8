"""The files, programs and commands of docs/own-components.md, run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import torch
from pattern_task import BASE_FREQUENCIES, NOVEL_FREQUENCIES, write_pattern_dataset

REPOSITORY_ROOT = Path(__file__).parents[1]
PAGE = (REPOSITORY_ROOT / "docs" / "own-components.md").read_text("utf-8")
MAX_LINE_COUNT = 60
MIN_ACCURACY_PERCENT = 70  # Chance is 20.


def extract_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


COMPONENTS_SOURCE, INSTANCES_SOURCE = extract_code_blocks("python")
RECIPE_SOURCE, PYPROJECT_SOURCE = extract_code_blocks("toml")
PROGRAM, TRAIN, EVALUATE, FIT, PREDICT = "".join(extract_code_blocks("sh")).splitlines()
PREDICT_WITHOUT_PLUGIN = PREDICT.replace("--plugin my_components.py", "")


def run_command_line(command_line, directory, site_directories=()):
    """Run a `python` or `handful` command in a new process, where nothing is registered yet."""
    program, *arguments = shlex.split(command_line)
    # Unlike `python -m`, the installed command does not import from the working directory; hence -P.
    interpreter_options = {"python": [], "handful": ["-P", "-m", "handful"]}[program]
    import_path = os.pathsep.join(map(str, [REPOSITORY_ROOT / "src", *site_directories]))
    process = subprocess.run(
        [sys.executable, *interpreter_options, *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": import_path},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr
    return process


def read_training_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


def assert_only_proxy_loss_was_minimized(run_directory):
    rows = read_training_log(run_directory)
    assert all(row["loss"] == row["proxy"] for row in rows)
    assert rows[-1]["proxy"] < rows[0]["proxy"] / 2


@pytest.fixture(scope="module")
def project_directory(tmp_path_factory):
    """The page's files and images. Those of `photos` and `new` show the test classes of `images`."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "my_components.py").write_text(COMPONENTS_SOURCE)
    (directory / "my_recipe.toml").write_text(RECIPE_SOURCE)
    write_pattern_dataset(directory / "images" / "train", BASE_FREQUENCIES[:-2], 40)
    write_pattern_dataset(directory / "images" / "val", BASE_FREQUENCIES[-2:], 20, seed=1)
    write_pattern_dataset(directory / "images" / "test", NOVEL_FREQUENCIES, 20, seed=2)
    write_pattern_dataset(directory / "photos", NOVEL_FREQUENCIES, 5, seed=3)
    write_pattern_dataset(directory / "new", NOVEL_FREQUENCIES, 10, seed=4)
    return directory


@pytest.fixture(scope="module")
def recipe_run_directory(project_directory):
    run_command_line(TRAIN, project_directory)
    return project_directory / "recipe-run"


@pytest.fixture(scope="module")
def prediction_output(project_directory, recipe_run_directory):
    """The standard output of `predict`, on the model that `fit` saved."""
    run_command_line(FIT, project_directory)
    return run_command_line(PREDICT, project_directory).stdout


def test_components_file_is_within_line_limit():
    assert len(COMPONENTS_SOURCE.splitlines()) <= MAX_LINE_COUNT


def test_program_trains_and_evaluates_own_components(project_directory):
    stdout = run_command_line(PROGRAM, project_directory).stdout
    accuracies = dict(re.findall(r"^(\w+): ([\d.]+)% with the head manhattan$", stdout, re.MULTILINE))
    assert float(accuracies["trained"]) > MIN_ACCURACY_PERCENT
    assert float(accuracies["untrained"]) < MIN_ACCURACY_PERCENT - 30
    assert_only_proxy_loss_was_minimized(project_directory / "run")


def test_recipe_trains_with_plugin(recipe_run_directory):
    assert_only_proxy_loss_was_minimized(recipe_run_directory)
    assert read_training_log(recipe_run_directory)[-1]["val_accuracy"] > MIN_ACCURACY_PERCENT


@pytest.mark.usefixtures("recipe_run_directory")
def test_evaluate_command_runs_plugin_head(project_directory):
    result = json.loads(run_command_line(EVALUATE, project_directory).stdout)
    assert result["head"] == "manhattan"
    assert result["accuracy"] > MIN_ACCURACY_PERCENT


def test_saved_model_predicts_with_plugin(prediction_output):
    rows = re.findall(r"^(\w+) .* new/(\w+)/\d+\.png$", prediction_output, re.MULTILINE)
    assert len(rows) == 50
    assert 100 * sum(target == label for label, target in rows) / len(rows) > MIN_ACCURACY_PERCENT


@pytest.mark.usefixtures("prediction_output")
def test_saved_model_without_plugin_names_missing_component(project_directory, cli, monkeypatch):
    monkeypatch.chdir(project_directory)
    result = cli(*shlex.split(PREDICT_WITHOUT_PLUGIN)[1:])
    assert result.status == 2
    assert "'small-convnet'" in result.stderr
    assert "--plugin" in result.stderr


def test_entry_point_replaces_plugin_option(project_directory, prediction_output, tmp_path):
    """`tmp_path` holds what pip installs for the page's pyproject.toml."""
    ((group, entry_points),) = tomllib.loads(PYPROJECT_SOURCE)["project"]["entry-points"].items()
    ((name, module_name),) = entry_points.items()
    metadata_directory = tmp_path / "my_components-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: my_components\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text(f"[{group}]\n{name} = {module_name}\n")
    (tmp_path / "my_components.py").write_text(COMPONENTS_SOURCE)
    process = run_command_line(PREDICT_WITHOUT_PLUGIN, project_directory, site_directories=[tmp_path])
    assert process.stdout == prediction_output


def test_instances_work_without_registration(project_directory, monkeypatch):
    source, decorator_count = re.subn(r"@handful\.register_.*\n", "", COMPONENTS_SOURCE)
    assert decorator_count == 3
    module, namespace = ModuleType("my_components"), {}
    exec(source, vars(module))
    monkeypatch.setitem(sys.modules, "my_components", module)
    monkeypatch.chdir(project_directory)
    torch.manual_seed(0)
    exec(INSTANCES_SOURCE, namespace)
    head_class = module.ManhattanHead
    with patch.object(head_class, "score", autospec=True, side_effect=head_class.score) as score:
        assert 100 * namespace["model"].score("new/") > MIN_ACCURACY_PERCENT
    score.assert_called()
