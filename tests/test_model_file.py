"""Model files: round trips, corruption, and format version 1."""

import json
import os
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from image_generation import write_image_dataset

from handful import Classifier, HandfulError, load
from handful.data.labels import normalize_label
from handful.data.locations import find_image
from handful.heads.registry import HEADS

LABELS = st.text(min_size=1, max_size=8) | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False)
CLASS_SIZES = st.lists(
    st.tuples(LABELS, st.integers(1, 3)),
    min_size=2,
    max_size=4,
    unique_by=lambda pair: normalize_label(pair[0]),
)
INDUCTIVE_HEADS = st.sampled_from(
    [name for name, head in HEADS.items() if not (head.transductive or head.requires_variance)]
)


def test_loaded_model_matches_fitted_model_offline(
    encoder_config, train_directory, test_directory, tmp_path, monkeypatch
):
    fitted = Classifier(**encoder_config).fit(train_directory)
    fitted.save(path := tmp_path / "new" / "model.safetensors")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    loaded = load(path)
    assert np.array_equal(loaded.predict_proba(test_directory), fitted.predict_proba(test_directory))
    assert loaded.summary_ == fitted.summary_
    assert str(train_directory).encode() not in path.read_bytes()
    assert list(path.parent.iterdir()) == [path]


@given(CLASS_SIZES, INDUCTIVE_HEADS, st.integers(0, 99))
def test_round_trip_preserves_any_model(encoder_config, tmp_path_factory, class_sizes, head, seed):
    labels = [label for label, count in class_sizes for _ in range(count)]
    images = np.random.default_rng(seed).integers(0, 256, (len(labels) + 2, 8, 8, 3), np.uint8)
    fitted = Classifier(**encoder_config, head=head).fit(images[2:], labels)
    fitted.save(path := tmp_path_factory.mktemp("round-trip") / "model")
    loaded = load(path)
    assert [(type(label), label) for label in loaded.model_.classes] == [
        (type(label), label) for label in fitted.model_.classes
    ]
    assert (loaded.summary_, loaded.classify(images)) == (fitted.summary_, fitted.classify(images))
    assert loaded.predict(images).tolist() == [prediction.label for prediction in fitted.classify(images)]
    assert np.array_equal(loaded.predict_proba(images), fitted.predict_proba(images))
    expected, actual = (model.add(images[:1], labels[0]).predict_proba(images) for model in (fitted, loaded))
    assert np.array_equal(actual, expected)


def test_model_file_is_accepted_as_encoder(model_file, train_directory, test_directory):
    actual = Classifier(encoder=model_file).fit(train_directory).predict_proba(test_directory)
    assert np.array_equal(actual, load(model_file).predict_proba(test_directory))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "damaged"),
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: content[:-9] + bytes([content[-9] ^ 1]) + content[-8:], "checksum"),
        (lambda content: content.replace(b"green", b"greed"), "checksum"),
        (lambda content: content.replace(b'"format_version":"2"', b'"format_version":"3"'), "newer"),
        (lambda content: content.replace(b'"format_version":"2"', b'"format_version":"1"'), "checksum"),
        (lambda content: safetensors.torch.save({"weight": torch.ones(1)}), "not one that handful wrote"),
        (lambda content: b"PK\x03\x04" + bytes(100), "not a handful file"),
    ],
)
def test_invalid_file_raises_specific_error(model_file, corrupt, message):
    model_file.write_bytes(corrupt(model_file.read_bytes()))
    with pytest.raises(HandfulError, match=message):
        load(model_file)


@given(st.data())
def test_any_corrupted_byte_is_detected(shared_model_file, tmp_path_factory, data):
    content = bytearray(shared_model_file.read_bytes())
    header_end = 8 + int.from_bytes(content[:8], "little")
    offset = data.draw(st.integers(0, header_end) | st.integers(0, len(content) - 1))
    content[offset] ^= data.draw(st.integers(1, 255))
    (path := tmp_path_factory.mktemp("corrupted") / "model").write_bytes(content)
    with pytest.raises(HandfulError):
        load(path)


def test_failed_write_preserves_existing_file(model_file, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    original_content, classifier = model_file.read_bytes(), load(model_file).remove("red")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(HandfulError, match="No space left"):
        classifier.save(model_file)
    assert model_file.read_bytes() == original_content
    assert list(model_file.parent.iterdir()) == [model_file]


def test_version_1_files_load_predict_and_update(train_directory, test_directory, tmp_path, monkeypatch):
    """The first release wrote these files, so they must never be regenerated."""
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    directory = Path(__file__).with_name("released")
    classifier = load(directory / "model-1.safetensors")
    expected = json.loads((directory / "model-1.json").read_text())
    stored_features = classifier.model_.support_set.features
    assert classifier.describe() == expected["summary"]
    np.testing.assert_allclose(classifier.predict_proba(test_directory), expected["probabilities"], atol=1e-4)
    classifier.add(write_image_dataset(tmp_path / "new", {"white": 2})).save(tmp_path / "updated")
    assert load(tmp_path / "updated").classes_.tolist() == ["blue", "green", "red", "white"]
    refitted = Classifier(directory / "encoder-1.safetensors").fit(train_directory)
    torch.testing.assert_close(refitted.model_.support_set.features, stored_features, atol=1e-4, rtol=0)


def test_saving_loaded_model_preserves_example_locations(model_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    classifier = load(model_file)
    example = classifier.model_.support_set.examples[0]
    Path(example.name).write_text("an unrelated file with the same name")
    classifier.save(model_file)
    assert find_image(example.fingerprint, 32, None).parent.name == example.label
