"""`Classifier`: its input types, its scikit-learn conventions, `add`, `remove` and `to_module`."""

import pickle
import shutil
import unicodedata
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from image_generation import COLORS, generate_color_image, list_files_and_labels, write_image_dataset
from PIL import Image
from sklearn.base import clone
from sklearn.datasets import load_sample_images
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score

from handful import Classifier, HandfulError, HandfulWarning, load
from handful.classifier.features import compute_features
from handful.data.decoding import decode_image
from handful.data.transforms import convert_to_float
from handful.heads.registry import HEADS


@pytest.fixture
def classifier(model_file):
    return load(model_file)


def test_paths_pillow_images_arrays_and_tensors_give_equal_probabilities(classifier, test_directory):
    paths, labels = list_files_and_labels(test_directory)
    expected = classifier.predict_proba(paths)
    arrays = np.stack([decode_image(path) for path in paths])
    pillow_images = [Image.fromarray(array) for array in arrays]
    tensor = convert_to_float(torch.from_numpy(arrays))
    for images in (map(str, paths), pillow_images, arrays, tensor, test_directory):
        assert np.array_equal(classifier.predict_proba(images), expected)
    assert np.array_equal(classifier.predict_proba(arrays[0]), expected[:1])
    assert list(classifier.predict(paths)) == labels == list(classifier.classes_[expected.argmax(1)])
    np.testing.assert_allclose(expected.sum(1), 1)
    assert classifier.predict_proba([]).shape == (0, 3)
    assert classifier.predict([]).shape == (0,)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_prediction_is_independent_of_batch(monkeypatch, classifier, test_directory, precision):
    monkeypatch.setenv("HANDFUL_PRECISION", precision)
    paths = list_files_and_labels(test_directory)[0]
    expected = classifier.predict_proba(paths)
    assert np.array_equal(classifier.predict_proba(paths[::-1] * 6)[: len(paths)], expected[::-1])
    assert np.array_equal(classifier.predict_proba(paths[5:6]), expected[5:6])


@pytest.mark.parametrize(
    "head", [name for name, head in HEADS.items() if not (head.transductive or head.requires_variance)]
)
def test_prediction_is_independent_of_image_index_for_every_head(encoder_config, head):
    images = np.random.default_rng(0).integers(0, 256, (250, 8, 8, 3), np.uint8)
    classifier = Classifier(**encoder_config, head=head).fit(images[:140], np.arange(140) % 70)
    expected = classifier.predict_proba(images[140:])
    assert np.array_equal(classifier.predict_proba(images[:139:-1])[::-1], expected)
    assert np.array_equal(classifier.predict_proba(images[171:172]), expected[31:32])


def test_default_model_is_independent_of_batch_and_robust_to_noise(default_encoder):
    scenes = load_sample_images().images
    crops = [scene[top : top + 300, top : top + 400] for scene in scenes for top in (0, 60, 120)]
    support, queries = [crops[index] for index in (0, 1, 3, 4)], [crops[2], crops[5]]
    classifier = Classifier().fit(support, ["temple", "temple", "flower", "flower"])
    noise = np.random.default_rng(0).normal(0, 0.15, (224, 224, 3))
    queries += [np.clip(decode_image(query, 224) / 255 + noise, 0, 1) for query in queries]
    predictions = classifier.classify(queries)
    assert [prediction.label for prediction in predictions] == ["temple", "flower"] * 2
    assert classifier.classify(queries[3:])[0].novelty == predictions[3].novelty
    assert classifier.classify([generate_color_image(COLORS["blue"], np.random.default_rng(0))])[0].unknown


def test_fit_is_independent_of_example_order(encoder_config, classifier, train_directory, test_directory):
    paths, labels = list_files_and_labels(train_directory)
    actual = Classifier(**encoder_config).fit(paths[::-1], labels[::-1]).predict_proba(test_directory)
    np.testing.assert_allclose(actual, classifier.predict_proba(test_directory), atol=1e-3)


@pytest.mark.parametrize(
    "classes", [["007", "10", "2"], ["NA", "None", "é 猫"], [10, 2, -1], [0.5, 1.5, 2.0], [7, "cat", "dog"]]
)
def test_labels_keep_value_and_type(encoder_config, train_directory, tmp_path, classes):
    paths = list_files_and_labels(train_directory)[0]
    labels = [label for label in classes for _ in range(5)]
    Classifier(**encoder_config).fit(paths, labels).save(tmp_path / "model")
    predictions = load(tmp_path / "model").predict(paths).tolist()
    assert [(label, type(label)) for label in predictions] == [(label, type(label)) for label in labels]


def test_classifier_follows_scikit_learn_conventions(encoder_config, train_directory):
    paths, labels = list_files_and_labels(train_directory)
    classifier = Classifier(**encoder_config)
    assert clone(classifier).get_params() == classifier.get_params()
    with pytest.raises(NotFittedError):
        classifier.predict(paths)
    assert cross_val_score(classifier, paths, labels, cv=2).min() == 1
    assert pickle.loads(pickle.dumps(classifier.fit(paths, labels))).score(paths, labels) == 1


def test_add_encodes_only_new_images_and_equals_full_fit(
    encoder_config, classifier, train_directory, test_directory, tmp_path, monkeypatch
):
    new_directory = write_image_dataset(tmp_path / "new", {"yellow": 4})
    original_probabilities = classifier.predict_proba(test_directory)
    engine = classifier.model_.get_engine()
    batch_sizes, run_engine = [], engine.run

    def record_batch_size(function, images):
        batch_sizes.append(len(images))
        return run_engine(function, images)

    monkeypatch.setattr(engine, "run", record_batch_size)
    classifier.add(new_directory)
    with pytest.warns(HandfulWarning, match="Left out 4 image"):
        classifier.add(new_directory)
    assert sum(batch_sizes) == 4 * 3  # Three views of each image.
    shutil.copytree(train_directory, new_directory, dirs_exist_ok=True)
    expected = Classifier(**encoder_config).fit(new_directory).predict_proba(test_directory)
    np.testing.assert_allclose(classifier.predict_proba(test_directory), expected, atol=1e-3)
    classifier.remove("yellow")
    np.testing.assert_allclose(classifier.predict_proba(test_directory), original_probabilities, atol=1e-6)


def test_unicode_normalization_forms_are_one_class(classifier, test_directory):
    paths = list_files_and_labels(test_directory)[0]
    classifier.add(paths[:1], "café").add(paths[1:2], unicodedata.normalize("NFD", "café"))
    assert classifier.summary_.counts["café"] == 2


def test_failed_update_leaves_model_unchanged(classifier, test_directory):
    expected = classifier.predict_proba(test_directory)
    with pytest.raises(HandfulError, match=r"missing\.png"):
        classifier.add(["missing.png"], ["new"])
    with pytest.raises(HandfulError, match="Did you mean 'green'"):
        classifier.remove("gren")
    with pytest.raises(HandfulError, match="two classes"):
        classifier.remove("green", "red")
    assert np.array_equal(classifier.predict_proba(test_directory), expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a"], "2 images but 1 labels"),
        (["a", "a"], "only one class"),
        (["a", None], r"labels\[1\] must be text or a number, got None"),
        (None, "a label"),
    ],
)
def test_invalid_labels_are_rejected(encoder_config, train_directory, labels, message):
    with pytest.raises(HandfulError, match=message):
        Classifier(**encoder_config).fit(list_files_and_labels(train_directory)[0][:2], labels)


def test_one_shot_fit_predicts_without_accuracy_estimate(encoder_config, train_directory, test_directory):
    paths, labels = list_files_and_labels(train_directory)
    classifier = Classifier(**encoder_config).fit(paths[::5], labels[::5])
    assert classifier.score(*list_files_and_labels(test_directory)) == 1
    assert "cannot be estimated" in classifier.describe()


def test_identical_classes_give_uniform_probabilities(encoder_config, train_directory):
    paths = list_files_and_labels(train_directory)[0]
    with pytest.warns(HandfulWarning, match="more than one label"):
        classifier = Classifier(**encoder_config).fit(paths[:1] * 2, ["a", "b"])
    np.testing.assert_allclose(classifier.predict_proba(paths[:8]), 0.5, atol=0.01)


def test_module_matches_predict_proba_and_has_gradients(monkeypatch, classifier, test_directory):
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    paths = list_files_and_labels(test_directory)[0]
    pixels = torch.from_numpy(np.stack([decode_image(path, 32) for path in paths]))
    images = convert_to_float(pixels).requires_grad_()
    logits = classifier.to_module()(images)
    np.testing.assert_allclose(logits.detach().softmax(1), classifier.predict_proba(paths), atol=1e-3)
    logits[:, 0].sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.abs().sum() > 0
    assert classifier.to_module()(torch.rand(1, 3, 50, 70)).shape == (1, 3)


def test_module_matches_predict_proba_on_upsampled_images(monkeypatch, classifier):
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    images = torch.randint(256, (4, 3, 6, 7), generator=torch.Generator().manual_seed(0)) / 255
    log_probabilities = classifier.to_module()(images.requires_grad_()).log_softmax(1)
    expected = np.log(classifier.predict_proba(images))
    np.testing.assert_allclose(log_probabilities.detach(), expected, atol=2e-3)
    assert torch.autograd.grad(log_probabilities[:, 0].sum(), images)[0].abs().sum() > 0


@torch.no_grad()
def test_small_int8_margin_is_recomputed_by_fallback_engine(classifier, monkeypatch):
    model, engine = classifier.model_, classifier.model_.get_engine()
    red, blue = (
        torch.tensor(COLORS[name]).view(1, 3, 1, 1).expand(1, 3, 32, 32) / 255 for name in ("red", "blue")
    )
    images = torch.cat([red.lerp(blue, weight) for weight in torch.linspace(0, 1, 400).tolist()])
    features = engine.run(compute_features, images)

    def predict_probabilities(precision):
        monkeypatch.setattr(engine, "precision", precision)
        predictions = model.predict_features(features, [""] * len(images), lambda index: images[[index]])
        return torch.from_numpy(np.stack([prediction.probabilities for prediction in predictions]))

    fallback_engine = SimpleNamespace(run=lambda *_: model.support_set.clean_features[:1])
    monkeypatch.setattr(engine, "get_fallback_engine", lambda: fallback_engine)
    probabilities = predict_probabilities("float32")
    is_recomputed = (predict_probabilities("int8") != probabilities).any(1)
    margins = -probabilities.log().topk(2).values.diff()[:, 0] / model.temperature
    assert 0 < is_recomputed.sum() < 40
    assert margins[is_recomputed].max() < 0.02 <= margins[~is_recomputed].min()
