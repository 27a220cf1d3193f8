"""Each kind of input and warning custom component, through the command line, Python and HTTP."""

import json
import math
import re
import shutil
import warnings
from dataclasses import dataclass
from unittest.mock import patch
from urllib.parse import quote

import numpy as np
import pytest
import torch
from image_generation import (
    RAMP,
    SCENE,
    encode_png,
    list_files_and_labels,
    write_image_dataset,
    write_parquet,
)
from PIL import Image
from scipy.spatial import distance
from serving import start_server
from torch import nn

from handful import (
    Classifier,
    Encoder,
    HandfulError,
    HandfulWarning,
    Head,
    UnreadableImageError,
    export_onnx,
    heat_map,
    load,
    load_onnx,
    write_report,
)
from handful.encoders.backbones import CUSTOM_BACKBONES
from handful.heads.registry import HEADS

CLASS_NAMES = ["007", "10", "2", "NA", "None", "two words", "café", "猫", "=1+1", "<script>alert(1)</script>"]


@pytest.fixture(scope="module")
def decoding_model_file(encoder_config, tmp_path_factory):
    """Return a model whose classes are the correct decodings of `expected_by_file`, and common wrong ones."""
    masked = SCENE.copy()
    masked[:, :32] = 255
    images = {
        "scene": SCENE,
        "rotated": np.rot90(SCENE),
        "inverted": 255 - SCENE,
        "masked": masked,
        "ramp": RAMP,
        "halves": RAMP > 0.5,
        "white": np.ones((8, 8)),
        "black": np.zeros((8, 8)),
    }
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    Classifier(**encoder_config, head="prototype").fit(list(images.values()), list(images)).save(path)
    return path


@pytest.fixture(scope="module")
def expected_by_file(tmp_path_factory):
    """Return image files of every format, warning with its label or the reason why it is unreadable."""
    directory, expected = tmp_path_factory.mktemp("formats"), {}
    scene, exif = Image.fromarray(SCENE), Image.Exif()
    exif[0x0112] = 6

    def save_image(name, label, image, **options):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(directory / name, **options)
        expected[directory / name] = label

    for suffix in ("jpg", "webp", "heic", "avif"):
        save_image(f"tagged.{suffix}", "scene", np.rot90(SCENE), exif=exif.tobytes())
    for bits, suffix in ((16, "png"), (12, "tif"), (10, "png")):
        save_image(f"{bits}-bit.{suffix}", "ramp", np.rint(RAMP * (2**bits - 1)).astype(np.uint16))
    for suffix in ("png", "webp"):
        rgba = np.dstack([SCENE, 255 * (RAMP > 0.5).astype(np.uint8)])
        save_image(f"transparent.{suffix}", "masked", rgba, exact=True)
    save_image("grey.jpg", "ramp", (255 * RAMP).astype(np.uint8))
    save_image("palette.png", "scene", scene.quantize())
    save_image("one-bit.png", "halves", RAMP > 0.5)
    save_image("cmyk.jpg", "scene", scene.convert("CMYK"))
    save_image("plain.bmp", "scene", scene)
    for suffix in ("tif", "gif", "mpo", "webp", "heic", "avif"):
        save_image(
            f"frames.{suffix}", "scene", scene, save_all=True, append_images=[Image.fromarray(255 - SCENE)]
        )
    save_image("dot.png", "black", Image.new("RGB", (1, 1)))
    save_image("strip.png", "white", Image.new("RGB", (5000, 1), "white"))
    save_image(
        "100-megapixels.jpg", "ramp", Image.fromarray((255 * RAMP).astype("u1")).resize((10**4,) * 2, 0)
    )
    save_image("CAPITALS.JPG", "scene", scene)
    save_image("really-png.Jpeg", "scene", scene, format="PNG")
    for name, reason, contents in [
        ("empty.jpg", "empty", b""),
        ("truncated.jpg", "cut short", (directory / "CAPITALS.JPG").read_bytes()[:-100]),
        ("text.png", "not an image", b"hello"),
        ("oversized.png", "150 megapixels", encode_png(13_000, 13_000, 8, 2, [])),
    ]:
        (directory / name).write_bytes(contents)
        expected[directory / name] = reason
    return expected


def test_every_image_format_gets_expected_label_in_all_interfaces(
    cli, decoding_model_file, expected_by_file, tmp_path
):
    directory = next(iter(expected_by_file)).parent
    result = cli("predict", decoding_model_file, directory, "--format", "jsonl")
    rows = {row["path"]: row for row in map(json.loads, result.stdout.splitlines())}
    python_results = dict(zip(rows, load(decoding_model_file).stream(directory), strict=True))
    assert (result.status, len(rows)) == (1, len(expected_by_file))
    with start_server(tmp_path, decoding_model_file) as server:
        for file, expected in expected_by_file.items():
            row, python_result, response = (
                rows[str(file)],
                python_results[str(file)],
                server.upload_files("/predict", file),
            )
            assert expected in row.get("label", row.get("error")), file.name
            if isinstance(python_result, UnreadableImageError):
                assert (python_result.name, python_result.reason) == (row["path"], row["error"])
                assert response == (400, {"error": f"{file.name}: {row['error']}"})
            else:
                assert (python_result.to_row(), response) == (row, (200, row | {"path": file.name}))


@pytest.fixture(params=["command", "python"])
def fit_classifier(request, cli, encoder_config, encoder_options, tmp_path_factory):
    """Return a function from data to the model, or None, and all messages."""

    def fit_with_cli(data):
        result = cli("fit", data, "-o", path := tmp_path_factory.mktemp("out") / "model", *encoder_options)
        assert (result.status, path.exists()) in {(0, True), (2, False)}
        return load(path) if path.exists() else None, result.stdout + result.stderr

    def fit_in_python(data):
        with warnings.catch_warnings(record=True, action="always", category=HandfulWarning) as caught:
            try:
                return Classifier(**encoder_config).fit(data), "\n".join(
                    str(warning.message) for warning in caught
                )
            except HandfulError as error:
                return None, str(error)

    return fit_with_cli if request.param == "command" else fit_in_python


def test_fit_lists_every_unreadable_file(fit_classifier, expected_by_file, train_directory, tmp_path):
    data = shutil.copytree(train_directory, tmp_path / "data")
    shutil.copytree(next(iter(expected_by_file)).parent, data / "formats")
    model, messages = fit_classifier(data)
    assert (model, messages.partition("cannot be read")[2].count(str(data))) == (None, 4)
    assert all(name in messages for name in ("empty.jpg", "truncated.jpg", "text.png", "oversized.png"))


def test_fit_ignores_system_files_and_test_split(fit_classifier, tmp_path):
    names = CLASS_NAMES[:-1]
    write_image_dataset(tmp_path / "train", dict.fromkeys([*names, "NA/monday/am"], 1))
    write_image_dataset(tmp_path / "test", dict.fromkeys(names, 2), seed=1)
    for name in (
        ".DS_Store",
        "2/._x.jpg",
        "2/Thumbs.db",
        "__MACOSX/x.jpg",
        ".ipynb_checkpoints/x.png",
        "notes.txt",
    ):
        (file := tmp_path / "train" / name).parent.mkdir(exist_ok=True)
        file.write_text("metadata")
    model, messages = fit_classifier(tmp_path)
    assert model.summary_.counts == dict.fromkeys(names, 1) | {"NA": 2}
    assert f"only {tmp_path / 'train'} is used" in messages
    assert [model.predict(tmp_path / "train" / name / "0-0.png")[0] for name in names] == names


def test_single_example_class_is_predicted_despite_imbalance(fit_classifier, test_directory, tmp_path):
    model, _ = fit_classifier(write_image_dataset(tmp_path, {"red": 1, "blue": 500}, size=16))
    assert model.predict(test_directory / "red").tolist() == ["red"] * 4


@pytest.mark.parametrize(
    ("counts", "cause"),
    [({"a": 1, "b": 1, "empty": 0}, "empty"), ({"a": 2}, "only one class"), ({}, "no images")],
)
def test_invalid_directory_error_names_cause(fit_classifier, tmp_path, counts, cause):
    model, messages = fit_classifier(write_image_dataset(tmp_path, counts))
    assert (model, cause in messages) == (None, True)


def test_conflicting_labels_are_reported_with_both_paths(fit_classifier, train_directory, tmp_path):
    data = shutil.copytree(train_directory, tmp_path / "data")
    duplicate = shutil.copy(original := data / "red" / "0-0.png", data / "blue" / "duplicate.png")
    assert f"{duplicate} (blue) = {original} (red)" in fit_classifier(data)[1]


@pytest.mark.parametrize("file_format", ["csv", "parquet"])
def test_table_and_directory_give_same_model(
    fit_classifier, train_directory, test_directory, model_file, tmp_path, file_format
):
    files, labels = list_files_and_labels(shutil.copytree(train_directory, tmp_path / "images"))
    if file_format == "csv":
        lines = [f"{file.relative_to(tmp_path)};{file.parent.name}" for file in files]
        (tmp_path / "list.csv").write_bytes("\r\n".join(["\ufeffPath;LABEL", ";", *lines, ""]).encode())
    else:
        names = sorted(set(labels), reverse=True)
        write_parquet(tmp_path / "list.parquet", files, list(map(names.index, labels)), names)
    model, _ = fit_classifier(tmp_path / f"list.{file_format}")
    assert np.array_equal(model.predict_proba(test_directory), load(model_file).predict_proba(test_directory))


def test_classes_are_built_over_http(encoder_options, test_directory, tmp_path):
    files, _ = list_files_and_labels(
        write_image_dataset(tmp_path / "named", dict.fromkeys(map(str, range(10)), 1))
    )
    imbalanced = write_image_dataset(tmp_path / "imbalanced", {"red": 1, "blue": 500}, size=16)
    (system_file := tmp_path / ".DS_Store").write_text("metadata")
    with start_server(tmp_path, *encoder_options) as server:
        assert server.upload_files("/examples?label=red", *imbalanced.glob("red/*")) == (200, {"added": 1})
        assert server.upload_files("/predict", files[0]) == (
            409,
            {"error": "The classifier needs examples of at least two classes first."},
        )
        assert server.upload_files("/examples?label=blue", system_file)[0] == 400
        assert server.upload_files("/examples?label=blue", *imbalanced.glob("blue/*")) == (
            200,
            {"added": 500},
        )
        assert {
            server.upload_files("/predict", file)[1]["label"] for file in test_directory.glob("red/*")
        } == {"red"}

        assert server.send_request("DELETE", "/examples?label=blue")[0] == 204
        assert server.upload_files("/examples?label=wrong", files[0])[0] == 200
        responses = [
            server.upload_files(f"/examples?label={quote(name)}", file)[1]
            for name, file in zip(CLASS_NAMES, files, strict=True)
        ]
        assert responses[0] == {"added": 1, "moved": [{"name": files[0].name, "from": "wrong"}]}
        assert [server.upload_files("/predict", file)[1]["label"] for file in files] == CLASS_NAMES


PLUGIN_SOURCE = """
import torch
from torch import nn

import handful


@handful.register_backbone("small-conv")
def create_conv_network():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2))


@handful.register_backbone("small-linear")
def create_linear_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 16))


@handful.register_head("nearest-mean")
class NearestMeanHead(handful.Head):
    def fit(self, support):
        return {"means": support.means}

    def score(self, state, queries):
        return -torch.cdist(queries, state["means"], p=1)
"""


@dataclass
class MinkowskiHead(Head):
    p: float = 1.0

    def fit(self, support):
        return {"means": support.means}

    def score(self, state, queries):
        return -torch.cdist(queries, state["means"], p=self.p)


class ScipyHead(MinkowskiHead):
    """A head without gradients, which cannot be traced."""

    def score(self, state, queries):
        episodes = zip(queries.detach().numpy(), state["means"].numpy(), strict=True)
        return -torch.tensor(np.array([distance.cdist(*pair) for pair in episodes]), dtype=queries.dtype)


def fit_custom_model(train_directory, head, network=None):
    torch.manual_seed(0)
    network = network or nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Tanh(), nn.AdaptiveAvgPool2d(2))
    return Classifier(encoder=Encoder.from_module(network, size=32), head=head).fit(train_directory)


@pytest.fixture
def plugin_file(tmp_path):
    (path := tmp_path / "components.py").write_text(PLUGIN_SOURCE)
    with patch.dict(HEADS), patch.dict(CUSTOM_BACKBONES):
        yield path


def test_report_supports_custom_components(train_directory, test_directory, tmp_path):
    model = fit_custom_model(train_directory, MinkowskiHead())
    files, labels = list_files_and_labels(test_directory)
    metrics = write_report(model=model, path=tmp_path / "r.html", images=files, labels=["red", *labels[1:]])
    assert metrics.accuracy == metrics.attack_curve[0] == (11, 12)
    assert (tmp_path / "r.html").read_text("utf-8").count("data:image/jpeg") == 3


def test_heatmap_supports_custom_components(train_directory, test_directory):
    model = fit_custom_model(train_directory, MinkowskiHead())
    explanation = heat_map(model=model, image=test_directory / "red" / "1-0.png")
    assert (explanation.label, explanation.heat.shape, explanation.heat.max()) == ("red", (32, 32), 1)


@pytest.mark.parametrize("p", [1, math.inf])
def test_export_supports_custom_components(train_directory, test_directory, tmp_path, p):
    model = fit_custom_model(train_directory, MinkowskiHead(p))
    agreement = export_onnx(model=model, path=tmp_path / "m.onnx", check=test_directory)
    assert (agreement.images, agreement.same_label) == (24, 24)
    predictions = load_onnx(tmp_path / "m.onnx").classify(test_directory)
    assert [prediction.label for prediction in predictions] == list_files_and_labels(test_directory)[1]


def test_unsupported_custom_component_is_named_in_error(train_directory, test_directory, tmp_path):
    model, image = fit_custom_model(train_directory, ScipyHead()), test_directory / "red" / "1-0.png"
    with pytest.raises(HandfulError, match=r"ScipyHead: .*needs gradients.* Set `attacked` to 0"):
        write_report(model, tmp_path / "r.html", test_directory)
    with pytest.raises(HandfulError, match=r"needs gradients .* ScipyHead"):
        heat_map(model, image)
    with pytest.raises(HandfulError, match=r"cannot export .* ScipyHead"):
        export_onnx(model, tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())
    assert write_report(model, tmp_path / "r.html", test_directory, attacked=0).accuracy == (12, 12)

    linear_network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 16))
    with pytest.raises(HandfulError, match="needs a layer with a feature map"):
        heat_map(fit_custom_model(train_directory, MinkowskiHead(), linear_network), image)
    with pytest.raises(HandfulError, match=r"model must be a fitted Classifier.* got a str"):
        heat_map("model.safetensors", image)


@pytest.mark.parametrize(("backbone", "has_heatmap"), [("small-conv", True), ("small-linear", False)])
def test_server_supports_plugin_components(
    cli, plugin_file, train_directory, test_directory, tmp_path, backbone, has_heatmap
):
    options = ["--encoder", backbone, "--size", 16, "--head", "nearest-mean"]
    result = cli("--plugin", plugin_file, "fit", train_directory, "-o", tmp_path / "model", *options)
    assert "Head: nearest-mean" in result.stdout
    new_images = write_image_dataset(tmp_path / "new", {"white": 2}).glob("*/*")
    with start_server(tmp_path, tmp_path / "model", "--plugin", plugin_file) as server:
        assert server.upload_files("/examples?label=white", *new_images) == (200, {"added": 2})
        status, body = server.upload_files("/explain", test_directory / "red" / "1-0.png")
        assert (status, body["label"], bool(body["heat_map"])) == (200, "red", has_heatmap)
        (tmp_path / "downloaded").write_bytes(server.send_request("GET", "/model")[1])
    assert load(tmp_path / "downloaded").classes_.tolist() == ["blue", "green", "red", "white"]

    del HEADS["nearest-mean"]
    result = cli("info", tmp_path / "model")
    (message,) = result.stderr.splitlines()
    assert (result.status, "'nearest-mean'" in message, "--plugin" in message) == (2, True, True)


def test_evaluate_and_sweep_accept_registered_backbone(cli, plugin_file, train_directory, tmp_path):
    options = ["small-conv", "--plugin", plugin_file, "--data", train_directory, "--split", "all"]
    options += ["--way", 3, "--queries", 2, "--episodes", 4]
    stdout = cli("evaluate", *options).stdout
    image_size = re.search(r"images of (\d+) pixels", stdout)[1]
    assert f"Encoder: small-conv at {image_size} pixels" in stdout
    assert "Head: hellinger-shared" in stdout
    options += ["--size", 24, "--head", "nearest-mean", "--strengths", 0.1]
    stdout = cli("sweep", *options, "-o", tmp_path / "sweep").stdout
    assert "Encoder: small-conv at 24 pixels" in stdout
    assert "Head: nearest-mean" in stdout
