"""A writer replaces only its own kind of file, and the command line drops no argument."""

import errno
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from handful import HandfulError, load, write_report
from handful._utils import file_kinds, filesystem
from handful.cli import output
from handful.encoders.files import save_encoder


@pytest.fixture(scope="module")
def sample_files(tmp_path_factory, shared_model_file, train_directory, test_directory):
    """Return a file of each kind, by name."""
    root, model = tmp_path_factory.mktemp("kinds"), load(shared_model_file)
    shutil.copy(shared_model_file, root / "model.safetensors")
    shutil.copy(train_directory / "red/0-0.png", root / "photo.png")
    save_encoder(model.model_.encoder, root / "encoder.safetensors")
    safetensors.torch.save_file({"weight": torch.ones(3)}, root / "weights.safetensors", {"format": "pt"})
    write_report(model, root / "report.html", test_directory, attacked=0)
    (root / "page.html").write_text("<!doctype html>\n<html><body>My page</body></html>")
    (root / "notes.txt").write_text("Notes")
    (root / "other.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch\x1a\x032.0")
    (root / "released.onnx").write_bytes(b"\x08\x0a\x12\x07pytorch...r\x0a\n\x04size\x12\x0232")
    for suffix in ("png", "pdf", "svg"):
        Figure((1, 1)).savefig(root / f"plot.{suffix}")
    return {path.name: path for path in root.iterdir()}


@pytest.mark.parametrize(
    ("kind", "expected_names"),
    [
        (file_kinds.MODEL, {"model.safetensors"}),
        (file_kinds.build_tensor_file_kind("encoder"), {"encoder.safetensors"}),
        (file_kinds.REPORT, {"report.html"}),
        (file_kinds.ONNX, {"released.onnx"}),
        (file_kinds.FIGURE, {"plot.png", "plot.pdf", "plot.svg"}),
    ],
)
def test_kind_matches_only_its_own_files(sample_files, kind, expected_names):
    assert {name for name, path in sample_files.items() if kind.matches(path)} == expected_names


@given(length=st.integers(0, 60) | st.integers(0, 100_000), is_start_damaged=st.booleans())
def test_damaged_file_of_the_same_kind_is_replaced(sample_files, length, is_start_damaged):
    for name, kind in (("model.safetensors", file_kinds.MODEL), ("report.html", file_kinds.REPORT)):
        content = sample_files[name].read_bytes()[:length]
        path = sample_files[name].with_stem("damaged")
        path.write_bytes(
            bytes(16) + content[16:] if is_start_damaged and kind is file_kinds.MODEL else content
        )
        with filesystem.open_atomic_writer(path, kind) as temporary_path:
            temporary_path.write_bytes(b"new")
        assert path.read_bytes() == b"new"


@pytest.mark.parametrize("command", ["fit", "report", "export", "explain"])
def test_command_does_not_overwrite_a_file_of_another_kind(
    cli, sample_files, model_file, train_directory, tmp_path, command
):
    name = {"export": "other.onnx", "explain": "photo.png"}.get(command, "encoder.safetensors")
    output_path = shutil.copy(sample_files[name], tmp_path / name)
    inputs = {"fit": [train_directory], "export": [model_file]}.get(command, [model_file, train_directory])
    result = cli(command, *inputs, "-o", output_path)
    assert (result.status, "would destroy" in result.stderr) == (2, True)
    assert output_path.read_bytes() == sample_files[name].read_bytes()


def test_save_does_not_overwrite_an_image(sample_files, model_file):
    with pytest.raises(HandfulError, match="would destroy"):
        load(model_file).save(sample_files["photo.png"])


def test_export_refuses_the_suffix_of_another_format(cli, model_file, tmp_path):
    assert "must end in .onnx" in cli("export", model_file, "-o", tmp_path / "m.tflite").stderr


def test_single_valued_option_given_twice_is_an_error(cli):
    assert "--data takes one value" in cli("evaluate", "x", "--data", "a", "--data=b").stderr
    assert "--output takes one value" in cli("fit", "x", "-o", "a", "--output", "b").stderr
    assert (
        "x does not exist"
        in cli("fit", "x", "-o", "a", "--robust", "--robust", "--set", "a", "--set", "b").stderr
    )


def test_lock_excludes_and_leaves_no_file(tmp_path):
    (path := tmp_path / "counter").write_text("0")
    barrier = threading.Barrier(4)

    def increment_counter(_):
        barrier.wait()
        for _ in range(5):
            with filesystem.lock_file(path), filesystem.lock_file(path):
                value = int(path.read_text())
                time.sleep(0.001)
                path.write_text(str(value + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_counter, range(4)))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("20", [path])


def test_closed_pipe_on_windows_exits_without_a_message(monkeypatch):
    monkeypatch.setattr(output, "_redirect_to_null", lambda _: None)
    with pytest.raises(SystemExit, match="141"), output.handle_stdout_errors():
        raise OSError(errno.EINVAL, "Invalid argument")
