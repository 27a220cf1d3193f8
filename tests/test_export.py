import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels
from PIL import Image
from processes import run_command

from handful import Classifier, HandfulError, export_onnx, load, load_onnx
from handful._utils import file_kinds
from handful.data.transforms import resize_images
from handful.encoders.factory import create_encoder
from handful.encoders.files import save_encoder
from handful.export import exporter
from handful.heads.registry import HEADS


@pytest.fixture(scope="module")
def small_encoder(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("encoder") / "conv4.safetensors"
    save_encoder(create_encoder("conv4", 16, []).encoder, path)
    return path


@pytest.fixture(scope="module", params=[16, 40])
def resize_session(request):
    class Resize(torch.nn.Module):
        def forward(self, images):
            return resize_images(images, request.param, round_enlarged=True)

    dynamic_shapes = ({2: "height", 3: "width"},)
    program = torch.onnx.export(Resize().eval(), (torch.zeros(2, 3, 41, 43),), dynamic_shapes=dynamic_shapes)
    return request.param, onnxruntime.InferenceSession(program.model_proto.SerializeToString())


@given(height=st.integers(1, 90), width=st.integers(1, 90))
def test_exported_resize_matches_eager_resize(resize_session, height, width):
    size, session = resize_session
    for shape in ((height, width), (height // 9 + 1, width // 9 + 1), (size, size)):
        images = torch.rand(2, 3, *shape, generator=torch.Generator().manual_seed(0))
        (actual,) = session.run(None, {"images": images.numpy()})
        expected, is_rounded = resize_images(images, size, round_enlarged=True), 4 * max(shape) <= size
        np.testing.assert_allclose(actual, expected, atol=5e-5 + is_rounded / 255, rtol=0)


def test_onnx_file_matches_model_for_any_input_shape(
    cli, encoder_config, train_directory, test_directory, tmp_path, monkeypatch
):
    files, labels = list_files_and_labels(train_directory)
    model = Classifier(**encoder_config).fit(
        files, [{"red": "rouge é", "blue": "007"}.get(name, name) for name in labels]
    )
    model.save(tmp_path / "model")
    result = cli(
        "export", tmp_path / "model", "-o", file := tmp_path / "model.onnx", "--check", test_directory
    )
    assert (result.status, result.stderr) == (0, "")
    assert "Checked on 24 images" in result.stdout
    assert {path.name for path in tmp_path.iterdir()} == {"model", "model.onnx"}
    onnx.checker.check_model(file, full_check=True)
    assert not re.search(rb"site-packages|\.py\b", file.read_bytes())

    session = onnxruntime.InferenceSession(file)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == ["007", "green", "rouge é"]
    for shape in [(1, 3, 1, 1), (5, 3, 7, 8), (1, 3, 32, 32), (3, 3, 301, 45)]:
        images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
        logits, probabilities, unknown, label = session.run(None, {"images": images.numpy()})
        expected = model.to_module()(images).detach()
        np.testing.assert_allclose(logits, expected, atol=0.02)
        np.testing.assert_allclose(probabilities, expected.softmax(1), atol=0.005)
        assert (unknown.shape, label.tolist()) == (shape[:1], model.classes_[logits.argmax(1)].tolist())

    # The example in the docs.
    markdown = (Path(__file__).parents[1] / "docs" / "export.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    for shape in [(7, 5), (100, 130), (900, 700)]:
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)).save("photo.jpg")
        exec(re.search(r"```python\n(import numpy.*?)```", markdown, re.DOTALL)[1], namespace := {})
        (prediction,) = load_onnx(file).classify("photo.jpg")
        assert namespace["label"].tolist() == [prediction.label]
        assert namespace["probabilities"].max() == pytest.approx(prediction.confidence, abs=1e-4)

    assert "3 classes: 007, green, rouge é" in cli("info", file).stdout
    assert "is an exported ONNX file" in cli("add", file, test_directory).stderr
    file.write_bytes(file.read_bytes()[:1000])
    assert file_kinds.ONNX.matches(file)


@pytest.mark.parametrize(
    "head", [name for name, head in HEADS.items() if not (head.transductive or name.startswith("hellinger"))]
)
def test_every_inductive_head_exports(small_encoder, train_directory, test_directory, tmp_path, head):
    agreement = export_onnx(
        Classifier(small_encoder, head).fit(train_directory), tmp_path / "m.onnx", check=test_directory
    )
    assert (agreement.images, agreement.same_label) == (24, 24)


@pytest.mark.parametrize(
    ("name", "size", "options"), [("conv4", 32, {"attention": True, "gaussian": True}), ("test_vit", 128, {})]
)
def test_int8_file_is_smaller_and_batch_independent(train_directory, tmp_path, name, size, options):
    torch.manual_seed(0)
    save_encoder(encoder := create_encoder(name, size, [], **options).encoder, tmp_path / "e.safetensors")
    export_onnx(
        Classifier(tmp_path / "e.safetensors").fit(train_directory), file := tmp_path / "m.onnx", int8=True
    )
    stored_bytes = sum(len(tensor.raw_data) for tensor in onnx.load(file).graph.initializer)
    assert stored_bytes < 0.45 * sum(weight.nbytes for weight in encoder.parameters())
    session, images = onnxruntime.InferenceSession(file), torch.rand(3, 3, 40, 40).numpy()
    images[0] *= 0.2
    single_logits, batch_logits = (
        session.run(None, {"images": batch})[0][0] for batch in (images[:1], images)
    )
    np.testing.assert_allclose(single_logits, batch_logits, atol=0.01)


def test_mismatching_file_is_not_written(small_encoder, train_directory, tmp_path, monkeypatch):
    files, labels = list_files_and_labels(train_directory)
    wrong_graph = exporter.convert_to_onnx(Classifier(small_encoder).fit(files, labels[::-1]).model_)
    monkeypatch.setattr(exporter, "convert_to_onnx", lambda _: wrong_graph)
    (file := tmp_path / "m.onnx").write_text("previous")
    with pytest.raises(HandfulError, match="Not written"):
        export_onnx(Classifier(small_encoder).fit(train_directory), file)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["previous"]


def test_export_does_not_overwrite_model(cli, model_file):
    assert "would destroy" in cli("export", model_file, "-o", model_file).stderr
    assert len(load(model_file).classes_) == 3


def test_predict_runs_onnx_file_without_pytorch_or_telemetry(
    cli, model_file, test_directory, tmp_path, monkeypatch
):
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    export_onnx(load(model_file), file := tmp_path / "model.onnx")
    (tmp_path / "bad.png").touch()
    inputs = [test_directory, tmp_path / "bad.png", "--format", "jsonl"]
    preamble = (
        "import os, sys; sys.modules['torch'] = None\n"
        "sys.addaudithook(lambda event, args: event == 'import' and 'onnxruntime' in args[0]"
        " and os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    status, stdout, _ = run_command("predict", file, *inputs, setup_code=preamble)
    rows, expected = (
        list(map(json.loads, text.splitlines()))
        for text in (stdout, cli("predict", model_file, *inputs).stdout)
    )
    assert (status, rows) == (1, [pytest.approx(row, abs=2e-4) for row in expected])
    assert [prediction.to_row() for prediction in load_onnx(file).classify(test_directory)] == rows[:-1]

    file.write_bytes(file.read_bytes()[:-500])
    assert "model.onnx is damaged" in cli("predict", file, test_directory).stderr
    model_file.replace(file)
    assert cli("predict", file, test_directory).status == 0
