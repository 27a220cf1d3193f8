import csv
import io
import json
import re
import shutil
import subprocess
import sys

import pytest
import typer.main
from image_generation import list_files_and_labels, write_image_dataset
from processes import run_command

from handful.cli.main import app
from handful.errors import HandfulError, emit_warnings
from handful.inference.torch_engine import TorchEngine


def parse_rows(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_fit_then_predict(cli, encoder_options, train_directory, test_directory, tmp_path):
    fit_result = cli("fit", train_directory, "-o", tmp_path / "m.safetensors", *encoder_options)
    assert fit_result.status == 0
    assert "3 classes, 15 examples: blue (5), green (5), red (5)" in fit_result.stdout
    assert "accuracy: 100% (95% interval 78% to 100%)" in fit_result.stdout
    assert fit_result.stdout.startswith("3 classes")
    assert "Head: hellinger-shared" in fit_result.stdout
    rows = parse_rows(cli("predict", tmp_path / "m.safetensors", test_directory, "--format", "jsonl"))
    files, labels = list_files_and_labels(test_directory)
    assert [(row["path"], row["label"]) for row in rows] == list(zip(map(str, files), labels, strict=True))
    assert list(rows[0]) == ["path", "label", "confidence", "unknown"]


def test_fit_lists_unreadable_files_before_encoding(
    cli, encoder_options, train_directory, tmp_path, monkeypatch
):
    data = shutil.copytree(train_directory, tmp_path / "data")
    (data / "red" / "empty.jpg").touch()
    (data / "blue" / "text.png").write_text("hello")
    monkeypatch.delattr(TorchEngine, "run")
    result = cli("fit", data, "-o", tmp_path / "m", *encoder_options)
    assert result.status == 2
    assert "empty.jpg" in result.stderr
    assert "text.png" in result.stderr
    assert not (tmp_path / "m").exists()


def test_fit_reports_duplicate_images(cli, encoder_options, train_directory, tmp_path):
    data = shutil.copytree(train_directory, tmp_path / "data")
    shutil.copy(data / "red" / "0-0.png", data / "blue" / "twin.png")
    shutil.copy(data / "red" / "0-1.png", data / "red" / "copy.png")
    result = cli("fit", data, "-o", tmp_path / "m", *encoder_options)
    assert f"{data / 'blue' / 'twin.png'} (blue) = {data / 'red' / '0-0.png'} (red)" in result.stdout
    assert "Left out 1 image" in result.stderr


def test_fit_does_not_overwrite_its_input(cli, encoder_options, train_directory, tmp_path):
    text = "path,label\n" + "".join(f"{file},{file.parent.name}\n" for file in train_directory.glob("*/*"))
    (csv_path := tmp_path / "list.csv").write_text(text)
    assert cli("fit", csv_path, "-o", csv_path, *encoder_options).status == 2
    assert csv_path.read_text() == text
    assert cli("fit", csv_path, "-o", tmp_path / "m", *encoder_options).status == 0


@pytest.mark.parametrize("output_format", ["table", "csv", "jsonl"])
def test_predict_continues_after_unreadable_file(cli, model_file, test_directory, tmp_path, output_format):
    (tmp_path / "bad.jpg").touch()
    result = cli(
        "predict", model_file, tmp_path / "bad.jpg", test_directory / "red", "--format", output_format
    )
    assert result.status == 1
    assert "the file is empty" in result.stdout
    assert result.stdout.count(".png") == 4


def test_class_names_are_escaped_in_every_format(cli, encoder_options, tmp_path):
    names = ["=1+1", "[bold]<script>", 'a,"b"\x1b[2J']
    data = write_image_dataset(tmp_path / "data", dict.fromkeys(names, 2))
    fit_result = cli("fit", data, "-o", tmp_path / "m", *encoder_options)
    table_result, csv_result, jsonl_result = (
        cli("predict", tmp_path / "m", data, "--format", name) for name in ("table", "csv", "jsonl")
    )
    for text in (fit_result.stdout, table_result.stdout):
        assert "[bold]<script>" in text
        assert "\x1b" not in text
    assert {row["label"] for row in csv.DictReader(io.StringIO(csv_result.stdout))} == {"'=1+1", *names[1:]}
    assert {row["label"] for row in parse_rows(jsonl_result)} == set(names)


def test_add_remove_and_info(cli, model_file, tmp_path):
    result = cli("add", model_file, write_image_dataset(tmp_path / "new", {"yellow": 2}))
    assert (result.status, "Head: hellinger-shared" in result.stdout) == (0, True)
    black_directory = write_image_dataset(tmp_path, {"black": 1}) / "black"
    assert cli("add", model_file, black_directory, "--label", "dark").status == 0
    assert cli("remove", model_file, "red", "blue").status == 0
    stdout = cli("info", model_file).stdout
    assert "dark (1), green (5), yellow (2)" in stdout
    assert "test_resnet at 32 pixels" in stdout
    assert "Head: hellinger-shared (" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "nowhere", "-o", "m"], "nowhere does not exist"),
        (["info", "nowhere"], "nowhere does not exist"),
        (["remove", "nowhere", "a"], "nowhere does not exist"),
        (["info", "."], "is a directory"),
        (["fit"], "Missing argument"),
    ],
)
def test_invalid_arguments_exit_with_status_2(cli, arguments, message):
    result = cli(*arguments)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("command", "expected_text", "excluded_modules"),
    [
        ([], "--plugin", "torch|numpy|pydantic"),
        # Typer itself imports pydantic, to convert the options before a command.
        (["fit"], "--encoder", "torch|numpy|handful.schema"),
    ],
)
def test_help_imports_no_heavy_package_or_plugin(command, expected_text, excluded_modules):
    environment = {"PYTHONPROFILEIMPORTTIME": "1"}
    status, stdout, stderr = run_command("--plugin", "missing.py", *command, "--help", env=environment)
    assert (status, expected_text in stdout) == (0, True)
    assert re.search(r"\| +typer$", stderr, re.MULTILINE)
    assert not re.search(rf"\| +({excluded_modules})$", stderr, re.MULTILINE)


def test_every_command_loads_plugins_in_order_before_it_runs(cli, tmp_path):
    commands = typer.main.get_command(app).commands.values()
    assert all(["--plugin"] in [option.opts for option in command.params] for command in commands)
    paths = [tmp_path / f"plugin_{index}.py" for index in range(3)]
    for path in paths:
        path.write_text(f"print({path.stem!r})")
    result = cli("--plugin", paths[0], "info", "nowhere", "--plugin", paths[1], "--plugin", paths[2])
    assert result.stdout.split() == [path.stem for path in paths]
    assert "nowhere does not exist" in result.stderr


def test_failing_plugin_is_named_with_its_line(cli, model_file, tmp_path):
    (path := tmp_path / "broken.py").write_text("pass\n1 / 0\n")
    result = cli("info", model_file, "--plugin", path)
    assert (result.status, result.stdout) == (2, "")
    assert "broken.py, line 2, raised ZeroDivisionError" in result.stderr


@pytest.mark.parametrize("option", ["--head", "--encoder"])
def test_unregistered_component_error_names_plugin_option(cli, train_directory, tmp_path, option):
    result = cli("fit", train_directory, "-o", tmp_path / "m", option, "unregistered")
    (message,) = result.stderr.splitlines()
    assert (result.status, "'unregistered'" in message, "--plugin" in message) == (2, True, True)


def test_library_errors_and_warnings_name_flags(cli, train_directory, tmp_path, monkeypatch):
    def fit_model(*args, **kwargs):
        emit_warnings("`skip_unreadable=True` and `other`.")
        raise HandfulError("`size` and `other`.")

    monkeypatch.setattr("handful.classifier.fitting.fit_model", fit_model)
    result = cli("fit", train_directory, "-o", tmp_path / "m")
    assert result.stderr.splitlines() == ["--skip-unreadable and `other`.", "Error: --size and `other`."]


def test_table_omits_confidence_of_unknown_image(cli, model_file, test_directory, tmp_path):
    ood_directory = write_image_dataset(tmp_path / "new", {"white": 2})
    rows = cli("predict", model_file, test_directory, ood_directory).stdout.splitlines()
    assert {("unknown" in row.split(), "%" in row) for row in rows[1:]} == {(True, False), (False, True)}


def test_demo_classifies_digits(cli, default_encoder, tmp_path):
    result = cli("demo", "-o", tmp_path)
    accuracy, tested_count = map(int, re.search(r"new images: (\d+)% of (\d+)", result.stdout).groups())
    assert accuracy > 80
    assert tested_count >= 125  # Some 8 x 8 digits are nearly identical, and count as repeats.
    assert tested_count + sum(map(int, re.findall(r"Left out (\d+)", result.stderr))) == 150
    assert "does not withstand deliberate attacks" in (tmp_path / "report.html").read_text("utf-8")
    train_names, test_names = (
        {file.name for file in tmp_path.glob(f"*{suffix}/*/*")} for suffix in ("examples", "back")
    )
    assert len(train_names) == 100
    assert not train_names & test_names


@pytest.mark.parametrize("is_gc_enabled", [True, False])
def test_import_preserves_garbage_collector_state(is_gc_enabled):
    script = f"import gc; {is_gc_enabled} or gc.disable(); from handful import load_onnx; "
    script += "print(gc.isenabled(), gc.get_freeze_count())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{is_gc_enabled} 0\n"
