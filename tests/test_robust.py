"""`fit --robust`, `--validation`, and the parts of training that the robust recipes use."""

import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from image_generation import list_files_and_labels, write_image_dataset
from PIL import Image
from sklearn.base import clone

from handful import (
    Batch,
    Classifier,
    Dataset,
    HandfulError,
    HandfulWarning,
    LossContext,
    LossInputs,
    load,
    load_encoder,
    load_recipe,
)
from handful.classifier.fitting import fit_model
from handful.data.labels import LabelledImages
from handful.datasets.dataset import UNLABELLED
from handful.perturbations.attacks import run_pgd
from handful.training import loop
from handful.training.augmentation import apply_mixup, apply_rotations, augment_images
from handful.training.finetuning import tune_encoder
from handful.training.losses import LOSSES, create_loss
from handful.training.recipe import Stage
from handful.training.sampling import Sampler
from handful.training.tuning_config import build_tuning_config

SHORT_ROBUST_OPTIONS = ["--robust", "--set", "steps=3"]


def generate_noise_dataset(labels, image_size=16):
    records = np.zeros(len(labels), [("pixels", "u1", (image_size, image_size, 3))])
    records["pixels"] = np.random.default_rng(0).integers(256, size=records["pixels"].shape)
    classes = list(map(str, range(max(labels) + 1)))
    return Dataset("noise", "all", classes, np.array(labels), records, np.arange(len(labels)))


def generate_batch(batch_size=32):
    torch.manual_seed(0)
    labels = torch.arange(batch_size) % 3
    return Batch(torch.rand(batch_size, 3, 8, 8), labels, labels[:0], labels[:0])


def test_adversarial_tuning_raises_robust_accuracy(train_directory, test_directory, tmp_path):
    torch.manual_seed(0)
    network = timm.create_model("test_vit", num_classes=0, img_size=32)
    # Zero-mean noise in the kernels makes the first layer sensitive to high frequencies, like a trained one.
    kernels = network.patch_embed.proj.weight.data
    kernels += 0.1 * (noise := torch.randn_like(kernels)) - 0.1 * noise.mean((2, 3), keepdim=True)
    safetensors.torch.save_file(network.state_dict(), weights_path := tmp_path / "weights.safetensors")
    train_data, test_data = (
        LabelledImages(*list_files_and_labels(directory)) for directory in (train_directory, test_directory)
    )

    def validate_tuning(*overrides):
        tuning = build_tuning_config(robust=True, epsilon=12 / 255, overrides=overrides)
        model = fit_model(
            train_data, "test_vit", weights=weights_path, size=32, tuning=tuning, validation=test_data
        )
        return model.summary.validation

    untuned = validate_tuning("steps=1", "optimiser.rate=1e-12")
    tuned = validate_tuning("steps=80", "optimiser.rate=3e-3")
    assert (tuned.correct_count, tuned.attack_count) == (12, 12)
    assert tuned.robust_correct_count >= untuned.robust_correct_count + 6


def test_robust_model_file_is_updatable_and_reports_no_unmeasured_accuracy(
    cli, train_directory, test_directory, encoder_options, tmp_path
):
    model_path, options = tmp_path / "model.safetensors", [*encoder_options, *SHORT_ROBUST_OPTIONS]
    stdout = cli("fit", train_directory, "-o", model_path, *options, "--epsilon", "4/255").stdout
    assert "%" not in stdout
    assert "--validation" in stdout
    assert "tuned against attacks of 4/255" in cli("info", model_path).stdout
    assert len(load(model_path).model_.support_set.layer_dims) == 1
    assert cli("add", model_path, write_image_dataset(tmp_path / "added", {"white": 3})).status == 0
    assert load(model_path).score(*list_files_and_labels(test_directory)) == 1
    query_directory = write_image_dataset(tmp_path / "queries", {"white": 1}, seed=5)
    assert load(model_path).predict(query_directory).tolist() == ["white"]


@pytest.mark.parametrize(
    "tuning_options",
    [SHORT_ROBUST_OPTIONS, ["--finetune", "--set", "finetune.steps=2"]],
    ids=["robust", "finetune"],
)
def test_tuned_fit_is_calibrated_on_reserved_objects(
    cli, encoder_options, test_directory, tmp_path, tuning_options
):
    data_directory = write_image_dataset(tmp_path / "data", {"red": 10, "green": 10, "blue": 5, "black": 2})
    result = cli("fit", data_directory, "-o", tmp_path / "model", *encoder_options, *tuning_options)
    assert "Cross-validated accuracy: 100%" in result.stdout
    classifier = load(tmp_path / "model")
    model, expected_temperature = classifier.model_, float(classifier.model_.temperature)
    reserved_labels = [
        example.label
        for example in model.support_set.examples
        if example.fingerprint not in model.encoder.spec.trained_fingerprints
    ]
    assert sorted(reserved_labels) == ["blue", "green", "green", "red", "red"]
    assert classifier.summary_.tuned_example_count == 22
    ood_directory = write_image_dataset(tmp_path / "ood", {"yellow": 4})
    assert all(prediction.unknown for prediction in classifier.classify(ood_directory))
    assert sum(prediction.unknown for prediction in classifier.classify(test_directory)) <= 3
    classifier.add(ood_directory).remove("yellow")
    assert float(classifier.model_.temperature) == expected_temperature


def test_validation_excludes_images_used_for_tuning(
    cli, train_directory, test_directory, encoder_options, tmp_path
):
    model_path = tmp_path / "model.safetensors"
    validation_directory = shutil.copytree(test_directory, tmp_path / "validation")
    shutil.copytree(train_directory / "red", validation_directory / "red", dirs_exist_ok=True)
    write_image_dataset(validation_directory, {"white": 2})
    options = [
        *SHORT_ROBUST_OPTIONS,
        "--unlabelled",
        test_directory / "blue",
        "--validation",
        validation_directory,
    ]
    fit_stdout = cli("fit", train_directory, "-o", model_path, *encoder_options, *options).stdout
    info_stdout = cli("info", model_path).stdout
    for expected in ("100% of 8 ", "PGD at 2/255", "9 validation image(s) that", "2 validation image(s) of"):
        assert expected in fit_stdout
        assert expected in info_stdout
    # The metrics were measured with the removed class, so they no longer apply.
    assert "Under attack" not in cli("remove", model_path, "green").stdout


def test_validation_uses_test_split_and_does_not_affect_fit(
    train_directory, test_directory, encoder_config, tmp_path
):
    shutil.copytree(train_directory, tmp_path / "train")
    shutil.copytree(test_directory, tmp_path / "Test")
    with pytest.warns(HandfulWarning, match="already split"):
        unvalidated, validated = (
            Classifier(**encoder_config).fit(tmp_path, validation=source) for source in (None, tmp_path)
        )
    assert np.array_equal(unvalidated.predict_proba(test_directory), validated.predict_proba(test_directory))
    metrics = validated.summary_.validation
    assert (metrics.image_count, metrics.seen_count) == (12, 0)
    from_lists = Classifier(**encoder_config).fit(
        train_directory, validation=list_files_and_labels(test_directory)
    )
    assert from_lists.summary_ == validated.summary_


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epsilon", "2/255"], "go with --robust"),
        (["--minutes", "1"], "go with --robust"),
        (["--robust", "--finetune"], "not both"),
        (["--robust", "--epsilon", "2"], "write 2/255"),
        (["--robust", "--epsilon", "nan"], "above 0"),
        (["--robust", "--minutes", "0"], "above 0"),
        (["--robust", "--set", "step=3"], "Did you mean 'steps'"),
        (["--robust", "--validation", "TRAIN_DIRECTORY"], "ones that the model learns from"),
        (["--robust", "--unlabelled", "missing"], "missing"),
    ],
)
def test_invalid_options_fail_before_tuning(
    cli, train_directory, encoder_options, tmp_path, monkeypatch, options, message
):
    monkeypatch.setattr(loop.Trainer, "run_step", None)
    options = [train_directory if option == "TRAIN_DIRECTORY" else option for option in options]
    result = cli("fit", train_directory, "-o", tmp_path / "model", *encoder_options, *options)
    assert (result.status, message in result.stderr) == (2, True)


def test_classifier_accepts_robust_parameters(train_directory, test_directory, encoder_config):
    arrays = [np.asarray(Image.open(path)) for path in list_files_and_labels(test_directory)[0][:2]]
    classifier = clone(Classifier(**encoder_config, robust=True, epsilon=1 / 255, minutes=0.005))
    metrics = classifier.fit(
        train_directory, unlabelled=arrays, validation=test_directory
    ).summary_.validation
    assert (metrics.epsilon, metrics.image_count, metrics.seen_count) == (1 / 255, 10, 2)
    with pytest.raises(HandfulError, match="robust=True"):
        Classifier(**encoder_config).fit(train_directory, unlabelled=arrays)


def test_tuning_does_not_import_accelerate(encoder_config, train_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    classifier = Classifier(**encoder_config, robust=True, minutes=0.001).fit(train_directory)
    assert classifier.model_.encoder.spec.training_epsilon


@pytest.mark.parametrize(("minutes", "expected_step_count"), [(None, 7), (1, 120), (0.001, 1)])
def test_time_budget_sets_step_count(encoder_config, monkeypatch, minutes, expected_step_count):
    steps = []

    def record_step(_, step, step_count):
        assert step < step_count
        steps.append(step)
        return 0.0

    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=lambda: 0.5 * len(steps)))
    monkeypatch.setattr(loop, "compute_learning_rate", record_step)
    monkeypatch.setattr(loop.Trainer, "run_step", lambda *_: {})
    config = build_tuning_config(robust=True, minutes=minutes, overrides=["steps=7"])
    tune_encoder(load_encoder(*encoder_config.values()), generate_noise_dataset([0, 0, 1, 1], 32), config)
    assert steps == list(range(expected_step_count))


@given(st.integers(0, 40), st.integers(2, 16), st.integers(0, 99))
def test_unlabelled_images_fill_at_most_half_of_batch(unlabelled_count, batch_size, batch_index):
    dataset = generate_noise_dataset([UNLABELLED] * unlabelled_count + [0, 0, 0, 1])
    sampler = Sampler(dataset, 16, allow_downscaling=False, seed=0, device=torch.device("cpu"))
    stage = Stage({"classes": 1}, sampler="balanced", batch_size=batch_size)
    labels = sampler.sample_batch(stage, batch_index).labels
    assert len(labels) == batch_size
    max_count = min(batch_size // 2, batch_size * unlabelled_count)
    assert bool(unlabelled_count) <= (labels == UNLABELLED).sum() <= max_count
    assert abs((labels == 0).sum() - (labels == 1).sum()) <= 2


def test_rotations_match_numpy_and_are_targets_of_rotation_loss():
    batch = generate_batch()
    rotated = apply_rotations(batch, 0.75)
    for image, actual, turn_count in zip(batch.images, rotated.images, rotated.rotations, strict=True):
        assert np.array_equal(actual, np.rot90(image, int(turn_count), (1, 2)))
    assert set(rotated.rotations.tolist()) == {0, 1, 2, 3}
    loss = create_loss(LOSSES["rotation"], LossContext(embedding_dim=5, class_count=3, image_size=8))
    embeddings = torch.randn(32, 5)
    inputs = LossInputs(rotated, embeddings, 5, loss.compute_targets(rotated))
    torch.testing.assert_close(loss(inputs), F.cross_entropy(loss.decoder(embeddings), rotated.rotations))


def test_mixup_weights_labels_and_images_equally():
    batch, logits = generate_batch(), torch.randn(32, 3)
    batch.labels[5] = UNLABELLED
    one_hot_labels = F.one_hot(batch.labels + 1)[:, 1:].float()
    mixed = apply_mixup(replace(batch, images=one_hot_labels[..., None, None]), 0.5)
    actual = LossInputs(mixed, logits, 3).cross_entropy(logits, batch.labels)
    torch.testing.assert_close(actual, F.cross_entropy(logits, mixed.images.flatten(1)))
    assert 0.3 < mixed.mixup_weights.max() <= 0.5


def test_resized_crop_stays_inside_image():
    torch.manual_seed(0)
    ramps = torch.linspace(0, 1, 64).expand(200, 3, 64, 64)
    crops = augment_images(ramps, Stage({"classes": 1}, max_shift=0, flip=False, crop_scale=0.5))
    assert (crops.diff(dim=3) > -1e-3).all()  # Reflection padding would reverse the ramp.
    crop_widths = crops[:, 0, 0, -1] - crops[:, 0, 0, 0]
    assert 0.48 < crop_widths.min() < 0.53 < 0.97 < crop_widths.max()


def test_distillation_targets_come_from_initial_encoder(encoder_config):
    initial_encoder, encoder = (load_encoder(*encoder_config.values()) for _ in range(2))
    recipe = load_recipe("robust-fit", ["network.size=32"])
    (stage,) = recipe.stages.values()
    trainer = loop.Trainer(
        recipe, generate_noise_dataset([0, 0, 1, 1], 32), encoder=encoder, precision="float32"
    )
    trainer.run_step(stage, step=0, learning_rate=0.1, epsilon=0.01)
    batch = trainer._sample_batch(stage, 1)
    targets = batch.loss_targets["anchor"]
    torch.testing.assert_close(targets, initial_encoder(batch.images), atol=1e-4, rtol=1e-4)
    embeddings = trainer.learner.embed(batch.images)
    expected = 2 - 2 * F.cosine_similarity(embeddings, targets).mean()
    assert expected > 0.01
    torch.testing.assert_close(trainer.learner.compute_losses(stage, batch, embeddings)["anchor"], expected)


def test_pgd_stops_at_threshold():
    evaluated_images = []

    def compute_brightness(images):
        evaluated_images.append(images)
        return images.mean((1, 2, 3))

    gray_image = torch.full((1, 3, 8, 8), 0.5)
    assert 0.54 < run_pgd(compute_brightness, gray_image, 0.1, stop_threshold=0.54).mean() < 0.58
    assert len(evaluated_images) <= 4
    assert run_pgd(compute_brightness, gray_image, 0.1, 2, return_last=True).mean() == pytest.approx(0.6)
