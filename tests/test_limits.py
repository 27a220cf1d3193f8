"""Input beyond a documented limit is rejected within a bound on memory and CPU time."""

import struct

import pytest
from image_generation import encode_png
from PIL import Image
from processes import limit_resources, linux_only, run_command
from serving import start_server

from handful import Classifier, HandfulError, load
from handful.data import labels
from handful.serve.workspace import Workspace

pytestmark = linux_only

EXTRA_BYTES, EXTRA_SECONDS = 150 * 2**20, 10
RESOURCE_LIMIT_SETUP = f"""
import os, processes, handful.classifier.fitting, handful.evaluation.evaluator
processes.limit_resources(os.getpid(), {EXTRA_BYTES}, {EXTRA_SECONDS})
"""
IMAGE_SIZE = 13_000


def run_with_resource_limits(*arguments):
    """Run on one thread, since each thread's stack counts towards the memory limit."""
    return run_command(*arguments, setup_code=RESOURCE_LIMIT_SETUP, env={"OMP_NUM_THREADS": "1"})


@pytest.fixture(scope="module")
def oversized_directory(tmp_path_factory):
    """Small files of 169 megapixels and more. Even one byte a pixel would exceed EXTRA_BYTES."""
    (directory := tmp_path_factory.mktemp("oversized") / "large").mkdir()
    rows = [bytes(IMAGE_SIZE // 8)] * IMAGE_SIZE
    (directory / "valid.png").write_bytes(encode_png(IMAGE_SIZE, IMAGE_SIZE, 1, 0, rows))
    (directory / "max-size.png").write_bytes(encode_png(2**31 - 1, 2**31 - 1, 8, 2, []))
    for suffix, layout in {"jpg": ">HH", "gif": "<HH", "bmp": "<ii"}.items():
        Image.new("RGB", (123, 123)).save(path := directory / f"false-header.{suffix}")
        true_size, false_size = (struct.pack(layout, size, size) for size in (123, IMAGE_SIZE))
        path.write_bytes(path.read_bytes().replace(true_size, false_size))
    return directory


def test_predict_rejects_images_over_pixel_limit(oversized_directory, model_file):
    status, stdout, _ = run_with_resource_limits("predict", model_file, oversized_directory)
    assert (status, stdout.count("larger than the limit of 150 megapixels")) == (1, 5)


def test_server_rejects_uploads_over_pixel_or_byte_limit(
    oversized_directory, model_file, test_directory, tmp_path
):
    with start_server(tmp_path, model_file) as server:
        expected_response = server.upload_files("/predict", test_directory / "red" / "1-0.png")
        limit_resources(server.process.pid, EXTRA_BYTES, EXTRA_SECONDS)
        for path in oversized_directory.iterdir():
            expected_error = f"{path.name}: larger than the limit of 150 megapixels"
            assert server.upload_files("/predict", path) == (400, {"error": expected_error})
        assert server.send_request("POST", "/predict", None, Content_Length=2**40)[0] == 413
        assert server.send_request("POST", "/predict", iter([bytes(2**20)] * 64 + [b"x"]))[0] == 413
        assert server.upload_files("/predict", test_directory / "red" / "1-0.png") == expected_response


def test_class_limit_is_checked_before_images_are_opened(model_file, tmp_path):
    (csv_path := tmp_path / "list.csv").write_text(
        "".join(f"{index}.jpg,{index}\n" for index in range(50_000))
    )
    status, _, stderr = run_with_resource_limits("fit", csv_path, "-o", tmp_path / "new")
    assert (status, stderr) == (2, "Error: labels must contain at most 10,000 classes, got 50,000.\n")
    with pytest.raises(HandfulError, match="classes, got 50,000"):
        Classifier().fit(csv_path)
    with pytest.raises(HandfulError, match="classes, got 50,003"):
        load(model_file).add(csv_path)


def test_model_at_class_limit_accepts_examples_but_no_new_class(model_file, test_directory, monkeypatch):
    monkeypatch.setattr(labels, "MAX_CLASSES", 2)
    model = load(model_file).add(test_directory).model_
    assert len(model.support_set.examples) == 27
    with pytest.raises(HandfulError, match="classes, got 4"):
        Workspace(model.encoder, model.head, model).add_examples([Image.new("RGB", (8, 8))], "black")


def test_evaluate_rejects_episode_count_over_limit(model_file, train_directory):
    options = ["--split", "all", "--way", 2, "--queries", 1, "--episodes", 10**10]
    status, _, stderr = run_with_resource_limits("evaluate", model_file, "--data", train_directory, *options)
    assert (status, "limit of 50,000,000" in stderr) == (2, True)
