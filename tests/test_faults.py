"""Fault injection: signals, concurrent writers, full disks, closed pipes and a missing network."""

import os
import shutil
import signal
import socket
import threading
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from image_generation import write_image_dataset
from processes import (
    kill_at_file_size,
    limit_file_size,
    linux_only,
    run_command,
    start_process,
    wait_for_process,
)

from handful import HandfulError, load
from handful._utils.file_kinds import MODEL
from handful._utils.filesystem import create_temporary_path, lock_file, open_atomic_writer
from handful.training.tracking import RunLog

pytestmark = linux_only

EXIT_ON_NETWORK_ACCESS = """
import os, sys
sys.addaudithook(lambda event, _: event in {"socket.connect", "socket.getaddrinfo"} and os._exit(99))
"""
# With a checkpoint after every step, so that a signal arrives in the middle of the run on any machine.
BLOCK_AT_STEP_25 = """
import time
from handful.training import checkpoint
from handful.training.loop import Trainer
checkpoint.CHECKPOINT_INTERVAL_SECONDS = 0
run_step = Trainer.run_step
Trainer.run_step = lambda *arguments: time.sleep(200) if arguments[2] == 25 else run_step(*arguments)
"""


def delay_fsync(seconds):
    return f"import os, time; os.fsync = lambda _: time.sleep({seconds})"


def list_temporary_files(directory):
    return list(directory.glob(".handful-*"))


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)


def build_train_arguments(data_directory, output_directory):
    overrides = [
        "network.size=16",
        "network.backbone=conv4",
        "validation.episodes=5",
        "stages.classes.batch=8",
    ]
    options = [part for override in overrides for part in ("--set", override)]
    return ["train", "supervised", "--data", data_directory, "-o", output_directory, "--steps", 60, *options]


@pytest.fixture(scope="module")
def new_class_directory(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("new-class"), {"yellow": 2})


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory):
    class_sizes = {f"c{index}": 8 for index in range(16)}
    return write_image_dataset(tmp_path_factory.mktemp("dataset"), class_sizes, size=16)


@pytest.fixture(params=["fit", "add"])
def overwrite_arguments(request, model_file, train_directory, new_class_directory, encoder_options, tmp_path):
    """A command that replaces `model_file` with a model of four classes."""
    if request.param == "add":
        return ["add", model_file, new_class_directory]
    data_directory = shutil.copytree(train_directory, tmp_path / "data")
    shutil.copytree(new_class_directory, data_directory, dirs_exist_ok=True)
    return ["fit", data_directory, "-o", model_file, *encoder_options]


@pytest.fixture
def evaluate_arguments(model_file, dataset_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path / "cache"))
    return ["evaluate", model_file, "--data", dataset_directory, "--queries", 2, "--episodes", 5]


def test_kill_during_write_preserves_model_and_next_run_removes_temporary_file(
    cli, overwrite_arguments, model_file
):
    original_content = model_file.read_bytes()
    size_limit = len(original_content) // 2
    assert run_command(*overwrite_arguments, setup_code=kill_at_file_size(size_limit))[0] == -signal.SIGXFSZ
    assert model_file.read_bytes() == original_content
    assert [path.stat().st_size for path in list_temporary_files(model_file.parent)] == [size_limit]
    assert cli(*overwrite_arguments).status == 0
    assert len(load(model_file).classes_) == 4
    assert not list_temporary_files(model_file.parent)


def test_cleanup_skips_active_temporary_file_and_user_files(tmp_path):
    (user_path := tmp_path / ".handful-notes.part").touch()
    os.utime(user_path, (0, 0))
    with create_temporary_path(tmp_path) as active_path:
        active_path.touch()
        with open_atomic_writer(tmp_path / "file", MODEL) as temporary_path:
            temporary_path.touch()
        assert set(list_temporary_files(tmp_path)) == {user_path, active_path}


def test_kill_during_cache_write_does_not_affect_later_runs(cli, evaluate_arguments, tmp_path, monkeypatch):
    assert run_command(*evaluate_arguments, setup_code=kill_at_file_size(20_000))[0] == -signal.SIGXFSZ
    assert len(list_temporary_files(tmp_path / "cache")) == 1
    assert not list((tmp_path / "cache").glob("*.npy"))
    result_after_kill = cli(*evaluate_arguments)
    assert (result_after_kill.status, list_temporary_files(tmp_path / "cache")) == (0, [])
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path / "empty-cache"))
    assert cli(*evaluate_arguments) == result_after_kill


def test_training_resumes_exactly_after_sigint_kill_and_full_disk(cli, dataset_directory, tmp_path):
    reference_directory, run_directory = tmp_path / "reference", tmp_path / "interrupted"
    assert cli(*build_train_arguments(dataset_directory, reference_directory)).status == 0
    arguments, log_path = build_train_arguments(dataset_directory, run_directory), run_directory / "log.jsonl"

    process = start_process(*arguments, setup_code=BLOCK_AT_STEP_25)
    wait_until(lambda: log_path.exists() and '"step": 20' in log_path.read_text(), process)
    process.send_signal(signal.SIGINT)
    status, _, stderr = wait_for_process(process)
    assert (status, "Interrupted" in stderr, list_temporary_files(run_directory)) == (130, True, [])

    checkpoint = (run_directory / "checkpoint.safetensors").read_bytes()
    assert run_command(*arguments, setup_code=kill_at_file_size(len(checkpoint) // 2))[0] == -signal.SIGXFSZ
    status, _, stderr = run_command(*arguments, setup_code=limit_file_size(len(checkpoint) // 2))
    assert (status, "Cannot write" in stderr, "checkpoint.safetensors" in stderr) == (2, True, True)
    assert (run_directory / "checkpoint.safetensors").read_bytes() == checkpoint

    assert (cli(*arguments).status, list_temporary_files(run_directory)) == (0, [])
    for name in ("checkpoint.safetensors", "encoder.safetensors"):
        actual = safetensors.torch.load_file(run_directory / name)
        expected = safetensors.torch.load_file(reference_directory / name)
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_full_disk_preserves_model(model_file, new_class_directory):
    original_content = model_file.read_bytes()
    result = run_command(
        "add", model_file, new_class_directory, setup_code=limit_file_size(len(original_content) // 2)
    )
    assert result == (2, "", f"Error: Cannot write {model_file}: File too large.\n")
    assert (model_file.read_bytes(), list_temporary_files(model_file.parent)) == (original_content, [])


def test_full_disk_error_between_checkpoints_names_log_file(tmp_path):
    (log := RunLog(tmp_path)).truncate(0)
    (event_path,) = tmp_path.glob("tensorboard/*")
    event_path.unlink()
    event_path.symlink_to("/dev/full")
    with pytest.raises(HandfulError, match=r"tfevents.*No space left"):
        log.append_row(1, "classes", 0.0, {"loss": 1.0})


def test_full_cache_error_names_environment_variable(evaluate_arguments, tmp_path):
    status, _, stderr = run_command(*evaluate_arguments, setup_code=limit_file_size(20_000))
    assert (status, "Set HANDFUL_CACHE" in stderr, list((tmp_path / "cache").iterdir())) == (2, True, [])


def test_failed_write_to_stdout_is_reported(model_file, test_directory):
    with Path("/dev/full").open("w") as stdout:
        status, _, stderr = run_command(
            "predict", model_file, test_directory, "--format", "csv", stdout=stdout
        )
    assert (status, stderr) == (2, "Error: Cannot write the results: No space left on device.\n")


@pytest.mark.parametrize("read_only_target", ["directory", "file"])
def test_read_only_output_is_rejected_and_preserved(overwrite_arguments, model_file, read_only_target):
    original_content = model_file.read_bytes()
    (read_only_path := model_file if read_only_target == "file" else model_file.parent).chmod(0o555)
    status, _, stderr = run_command(*overwrite_arguments, obey_permissions=True)
    read_only_path.chmod(0o755)
    assert (status, stderr.startswith(f"Error: Cannot write {model_file}: ")) == (2, True)
    assert model_file.read_bytes() == original_content


def test_named_pipe_is_not_replaced_by_file(cli, train_directory, tmp_path):
    os.mkfifo(pipe_path := tmp_path / "pipe")
    assert "a device or a pipe" in cli("fit", train_directory, "-o", pipe_path).stderr
    assert pipe_path.is_fifo()


def test_file_as_output_directory_is_rejected(cli, train_directory, model_file):
    result = cli("fit", train_directory, "-o", model_file / "new")
    assert f"{model_file} is a file, not a directory" in result.stderr


def test_sigint_during_write_preserves_model(model_file, new_class_directory):
    original_content = model_file.read_bytes()
    process = start_process("add", model_file, new_class_directory, setup_code=delay_fsync(200))
    wait_until(lambda: list_temporary_files(model_file.parent), process)
    process.send_signal(signal.SIGINT)
    status, _, stderr = wait_for_process(process)
    assert (status, stderr.startswith("Interrupted")) == (130, True)
    assert (model_file.read_bytes(), list_temporary_files(model_file.parent)) == (original_content, [])


def test_closed_pipe_stops_predict_silently_but_not_explain(model_file, test_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    output_path, streams = (
        model_file.with_name("maps.png"),
        dict.fromkeys(("stdout", "stderr"), write_descriptor),
    )
    predict_process = start_process("predict", model_file, test_directory, stdout=write_descriptor)
    explain_process = start_process(
        "explain", model_file, test_directory / "red", "-o", output_path, **streams
    )
    os.close(write_descriptor)
    assert wait_for_process(predict_process) == (141, None, "")
    assert (wait_for_process(explain_process)[0], output_path.exists()) == (0, True)


def test_offline_fit_suggests_weights_option_and_predict_succeeds(model_file, train_directory, tmp_path):
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))  # Without `listen`, so connections are refused.
        endpoint = f"http://127.0.0.1:{refusing_socket.getsockname()[1]}"
        environment = {"HF_ENDPOINT": endpoint, "NO_PROXY": "*", "no_proxy": "*"}
        environment |= dict.fromkeys(("HF_HOME", "HF_HUB_CACHE"), str(tmp_path / "hub"))
        fit_process = start_process("fit", train_directory, "-o", tmp_path / "new", env=environment)
        result = run_command(
            "predict", model_file, train_directory, env=environment, setup_code=EXIT_ON_NETWORK_ACCESS
        )
        assert result[0] == 0
        status, _, stderr = wait_for_process(fit_process)
    assert (status, stderr.count("\n"), "pass it as --weights" in stderr) == (2, 1, True)


@pytest.mark.parametrize("fraction", [0.001, 0.5, 0.9999])
def test_every_command_reports_truncated_model_without_modifying_it(
    cli, model_file, test_directory, tmp_path, fraction
):
    truncated_content = model_file.read_bytes()[: int(fraction * model_file.stat().st_size)]
    model_file.write_bytes(truncated_content)
    for command, *arguments in [
        ["predict", test_directory],
        ["add", test_directory],
        ["remove", "red"],
        ["info"],
        ["report", test_directory, "-o", tmp_path / "report.html"],
        ["explain", test_directory, "-o", tmp_path / "maps.png"],
        ["export", "-o", tmp_path / "model.onnx"],
        ["serve", "--port", 0],
        ["evaluate", "--data", test_directory],
    ]:
        result = cli(command, model_file, *arguments)
        assert (result.status, f"{model_file} is damaged, cut short" in result.stderr) == (2, True), command
    assert model_file.read_bytes() == truncated_content


def test_concurrent_adds_are_both_applied(model_file, new_class_directory, tmp_path):
    directories = [new_class_directory, write_image_dataset(tmp_path / "other", {"black": 2})]
    # The delay would make the two writes overlap if there were no lock.
    processes = [
        start_process("add", model_file, directory, setup_code=delay_fsync(2)) for directory in directories
    ]
    assert [wait_for_process(process)[0] for process in processes] == [0, 0]
    assert load(model_file).classes_.tolist() == ["black", "blue", "green", "red", "yellow"]


def test_save_waits_for_update_that_holds_lock(model_file):
    original = load(model_file)
    save_thread = threading.Thread(target=load(model_file).remove("red").save, args=[model_file])
    with lock_file(model_file):
        save_thread.start()
        save_thread.join(1)
        original.save(model_file)
    save_thread.join()
    assert load(model_file).classes_.tolist() == ["blue", "green"]
