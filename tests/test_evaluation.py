"""The Evaluator under attacks and corruptions, and the commands `evaluate` and `sweep`."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

from handful.datasets.opening import open_dataset
from handful.encoders.files import load_encoder, save_encoder
from handful.evaluation import evaluator as evaluator_module
from handful.evaluation.conditions import Perturbation
from handful.evaluation.evaluator import Evaluator
from handful.heads.registry import HEADS
from handful.inference.torch_engine import TorchEngine

CORRUPTION_KINDS = ["noise", "blur", "jpeg", "contrast", "fog"]


@pytest.fixture(scope="module")
def digits_directory(tmp_path_factory):
    """Return digits of such low contrast that a perturbation of 8/255 can change their class."""
    root, source = tmp_path_factory.mktemp("digits"), load_digits()
    for index in range(300):
        (class_directory := root / str(source.target[index])).mkdir(exist_ok=True)
        Image.fromarray((120 + source.images[index]).astype(np.uint8)).save(class_directory / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def encoder(encoder_config):
    return load_encoder(*encoder_config.values())


@pytest.fixture(scope="module")
def evaluator(encoder, digits_directory):
    return Evaluator(
        encoder, open_dataset(digits_directory, split="all", photo_size=32), shot=5, queries=3, episodes=6
    )


@pytest.fixture
def run_command(cli, encoder_options, digits_directory):
    def run_on_digits(command, *options):
        return cli(
            command,
            *encoder_options[1:],
            "--data",
            digits_directory,
            "--episodes",
            4,
            "--queries",
            2,
            *options,
        )

    return run_on_digits


def record_attacked_images(monkeypatch):
    """Return a list that receives the images of every batch that an Evaluator attacks."""
    batches, attack_images = [], evaluator_module.attack_images
    monkeypatch.setattr(
        evaluator_module,
        "attack_images",
        lambda *arguments: batches.append(attack_images(*arguments)) or batches[-1],
    )
    return batches


@pytest.mark.parametrize("kind", ["fgsm", "pgd", "auto", *CORRUPTION_KINDS])
def test_zero_strength_returns_clean_result_without_perturbing(evaluator, monkeypatch, kind):
    for name in ("attack_images", "corrupt_images"):
        monkeypatch.setattr(evaluator_module, name, lambda *_: pytest.fail("An image was perturbed."))
    clean, result = evaluator.run("hellinger"), evaluator.run("hellinger", Perturbation(kind, 0))
    assert (result.accuracy, result.ci95, result.displacement) == (clean.accuracy, clean.ci95, 0)


@pytest.mark.parametrize("kind", CORRUPTION_KINDS)
def test_corruption_changes_embeddings_unless_strength_is_zero(evaluator, kind):
    """`run` skips strength 0, so this calls the code that it skips."""
    embeddings = evaluator.get_embeddings()
    assert torch.equal(evaluator.encode_corrupted(embeddings, Perturbation(kind, 0)), embeddings)
    assert not torch.equal(evaluator.encode_corrupted(embeddings, Perturbation(kind, 0.5)), embeddings)


@pytest.mark.parametrize("kind", ["fgsm", "pgd"])
@pytest.mark.parametrize("epsilon", [0, 0.01])
def test_attack_changes_queries_by_epsilon(evaluator, kind, epsilon):
    images = evaluator.dataset.images(evaluator.image_indices[evaluator.episodes.queries[1]])
    attack = Perturbation(kind, epsilon, steps=2)
    attacked_images = evaluator.attack_queries(lambda batch: evaluator.encoder(batch)[:, :5], 1, attack, 4)
    assert float((attacked_images - images).abs().max()) == pytest.approx(epsilon, rel=1e-4, abs=0)


@pytest.mark.parametrize("kind", ["fgsm", "pgd", "noise"])
def test_negligible_strength_is_applied_and_preserves_accuracy(encoder, digits_directory, monkeypatch, kind):
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    evaluator = Evaluator(
        encoder, open_dataset(digits_directory, photo_size=32), shot=5, queries=3, episodes=3
    )
    result = evaluator.run("hellinger", Perturbation(kind, 1e-7, steps=2))
    assert result.accuracy == result.clean_accuracy
    assert 0 < result.displacement < 1e-4


@pytest.mark.parametrize("epsilon", [0.25 / 255, 1 / 255])
def test_pgd_is_at_least_as_strong_as_fgsm(evaluator, epsilon):
    fgsm_result, pgd_result = (
        evaluator.run("hellinger", Perturbation(kind, epsilon)) for kind in ("fgsm", "pgd")
    )
    assert pgd_result.accuracy <= fgsm_result.accuracy < fgsm_result.clean_accuracy


@pytest.mark.parametrize(
    "head", [name for name in HEADS if name not in {"hellinger-shared", "hellinger-learnt"}]
)
def test_pgd_defeats_undefended_encoder_with_every_head(evaluator, head):
    result = evaluator.run(head, Perturbation("pgd", 8 / 255))
    assert result.clean_accuracy > 40
    assert result.accuracy < 3
    assert result.settings["transductive"] == HEADS[head].transductive


def test_pgd_defeats_default_encoder_at_epsilon_8_over_255(default_encoder, tmp_path):
    source = load_digits()
    for index in np.flatnonzero(source.target < 2)[:12]:
        (class_directory := tmp_path / str(source.target[index])).mkdir(exist_ok=True)
        Image.fromarray((15 * source.images[index]).astype(np.uint8)).save(class_directory / f"{index}.png")
    evaluator = Evaluator(default_encoder, open_dataset(tmp_path, photo_size=224), 2, 3, 2, 1)
    result = evaluator.run("hellinger", Perturbation("pgd", 8 / 255, steps=5))
    assert (result.clean_accuracy, result.accuracy) == (100, 0)


def test_transfer_attack_is_effective_but_weaker_than_white_box_attack(evaluator, encoder):
    torch.manual_seed(1)
    similar_encoder, unrelated_encoder = copy.deepcopy(encoder), copy.deepcopy(encoder)
    for weight, unrelated_weight in zip(
        similar_encoder.parameters(), unrelated_encoder.parameters(), strict=True
    ):
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(unrelated_weight)
            weight.add_(0.3 * weight.std() * torch.randn_like(weight))
    attack = Perturbation("pgd", 1 / 255)
    white_box, similar, unrelated = (
        Evaluator(encoder, evaluator.dataset, 5, 5, 3, 6, transfer_from=source).run("hellinger", attack)
        for source in (encoder, similar_encoder, unrelated_encoder)
    )
    assert white_box.accuracy == evaluator.run("hellinger", attack).accuracy
    assert white_box.accuracy + 10 < unrelated.accuracy
    assert white_box.accuracy < similar.accuracy < min(unrelated.accuracy, similar.clean_accuracy - 10)


@pytest.mark.parametrize(("head", "expected_batch_sizes"), [("prototype", [6, 2, 2, 2]), ("tim", [6, 6])])
def test_attack_is_independent_of_batch_size(encoder, evaluator, monkeypatch, head, expected_batch_sizes):
    evaluator, batches = (
        Evaluator(encoder, evaluator.dataset, 3, 2, 2, 1),
        record_attacked_images(monkeypatch),
    )
    evaluator.run(head, Perturbation("fgsm", 0.01))
    monkeypatch.setattr(evaluator_module, "get_attack_batch_size", lambda _: 2)
    evaluator.run(head, Perturbation("fgsm", 0.01))
    assert [len(batch) for batch in batches] == expected_batch_sizes
    expected, actual = torch.cat(batches).chunk(2)
    assert (actual == expected).float().mean() > 0.99
    images = evaluator.dataset.images(evaluator.image_indices[evaluator.episodes.queries[0]])
    assert (expected - images).abs().max() == pytest.approx(0.01, abs=1e-6)


def test_embeddings_are_cached_until_weights_change(encoder, digits_directory, monkeypatch, tmp_path):
    def compute_embeddings(source, episode_count):
        dataset = open_dataset(digits_directory, split="all", photo_size=32)
        return Evaluator(source, dataset, episodes=episode_count).get_embeddings()

    batch_sizes, run_engine = [], TorchEngine.run

    def record_batch_size(engine, function, images):
        batch_sizes.append(len(images))
        return run_engine(engine, function, images)

    monkeypatch.setattr(TorchEngine, "run", record_batch_size)
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path / "first"))
    compute_embeddings(encoder, 1)
    incremental_embeddings = compute_embeddings(encoder, 200)
    assert sum(batch_sizes) == 300
    modified_encoder = copy.deepcopy(encoder)
    next(modified_encoder.parameters()).neg_()
    assert not torch.equal(compute_embeddings(modified_encoder, 200), incremental_embeddings)
    monkeypatch.setenv("HANDFUL_CACHE", str(tmp_path / "second"))
    assert torch.equal(compute_embeddings(encoder, 200), incremental_embeddings)


def test_json_output_has_metrics_and_settings(run_command):
    metrics, repeated_metrics, reseeded_metrics = (
        json.loads(run_command("evaluate", "--json", "--seed", seed).stdout) for seed in (3, 3, 4)
    )
    assert metrics == repeated_metrics
    assert metrics["ci95"] != reseeded_metrics["ci95"]
    expected = {
        "way": 5,
        "shot": 1,
        "episodes": 4,
        "seed": 3,
        "head": "hellinger",
        "resolved_head": "hellinger-shared",
        "head_settings": {"shrinkage": 0.3, "between": 0.1},
        "attack": None,
        "split": "test",
    }
    assert metrics.items() >= expected.items()
    attack_metrics = json.loads(
        run_command("evaluate", "--json", "--seed", 3, "--attack", "auto", "--epsilon", "16/255").stdout
    )
    assert (attack_metrics["accuracy"], attack_metrics["clean_accuracy"]) == (0, metrics["accuracy"])
    assert attack_metrics["epsilon"] == 16 / 255


def test_output_marks_transductive_head(run_command):
    assert (
        "Head: tim (transductive)"
        in run_command("evaluate", "--head", "tim", "--corruption", "fog:0.5").stdout
    )


def test_trained_classes_are_rejected_unless_allowed(cli, encoder, digits_directory, tmp_path):
    trained_encoder = copy.deepcopy(encoder)
    trained_encoder.spec = replace(trained_encoder.spec, trained_classes=["3", "cat"])
    save_encoder(trained_encoder, tmp_path / "encoder.safetensors")
    command = [
        "evaluate",
        tmp_path / "encoder.safetensors",
        "--data",
        digits_directory,
        "--split",
        "all",
        "--episodes",
        2,
    ]
    result = cli(*command)
    assert result.status == 2
    assert "trained on 1 of these classes (3)" in result.stderr
    assert "NOT FEW-SHOT" in cli(*command, "--allow-trained-classes").stdout
    assert "not a classifier" in cli("info", tmp_path / "encoder.safetensors").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--attack", "pgd", "--epsilon", "8"], "write 8/255"),
        (["--attack", "pgd", "--epsilon", "1/0"], "not a number"),
        (["--epsilon", "8/255"], "Choose an --attack"),
        (["--attack", "pgd", "--noise", "0.1"], "Choose one"),
        (["--noise", "nan"], "from 0 to 1"),
        (["--corruption", "blurr:1"], "Did you mean 'blur'"),
        (["--attack", "auto", "--head", "tim"], "Use pgd"),
        (["--transfer-from", "resnet18"], "attacks only"),
        (["--head", "proto"], "Did you mean 'prototype'"),
        (["--shot", "50"], "need 52 images"),
    ],
)
def test_invalid_options_exit_with_usage_error(run_command, options, message):
    result = run_command("evaluate", *options)
    assert (result.status, result.stdout) == (2, "")
    assert message in result.stderr


def test_sweep_writes_table_json_and_plot(run_command, tmp_path):
    table = run_command("sweep", "-o", tmp_path, "--over", "noise,fgsm", "--strengths", "1/255,0.1").stdout
    points = json.loads((tmp_path / "sweep.json").read_text())
    assert (
        [point["noise"] for point in points[:3]]
        == [point["epsilon"] for point in points[3:]]
        == [0, 1 / 255, 0.1]
    )
    assert 0 == points[0]["displacement"] < points[1]["displacement"] < points[2]["displacement"]
    assert points[2] == json.loads(run_command("evaluate", "--noise", "0.1", "--json").stdout)
    assert f"fgsm      1/255     {points[4]['accuracy']:.2f}" in table
    with Image.open(tmp_path / "sweep.png") as plot:
        assert np.asarray(plot).std() > 5
