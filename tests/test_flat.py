"""The warp loss, its branches, and fine-tuning."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from image_generation import list_files_and_labels, write_image_dataset
from torchvision.models import GoogLeNet, GoogLeNet_Weights

from handful import Classifier, HandfulError, load
from handful.datasets.opening import open_dataset
from handful.encoders.factory import create_encoder, prepare_for_training
from handful.encoders.files import load_encoder
from handful.perturbations.warps import WarpConfig
from handful.reproduction.flat_episodes import compute_warp_errors
from handful.training import loop
from handful.training.augmentation import Batch
from handful.training.checkpoint import RunDirectory
from handful.training.finetuning import CosineClassifier, finetune, imprint_weights
from handful.training.learner import Learner
from handful.training.optimizer import compute_learning_rate
from handful.training.recipe import Finetuning, Optimiser, Stage
from handful.training.recipe_files import load_recipe
from handful.training.sampling import Sampler
from handful.training.views import create_views


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    counts = {f"c{n:02}": 4 + n for n in range(20)}
    return write_image_dataset(tmp_path_factory.mktemp("uneven"), counts, size=32)


@pytest.fixture
def dataset(data_directory):
    return open_dataset(data_directory, split="all", photo_size=16)


@pytest.fixture
def encoder():
    torch.manual_seed(0)
    return create_encoder("conv4", 16, []).encoder


def create_episode():
    labels = torch.arange(3).repeat_interleave(2)
    return Batch(torch.rand(12, 3, 32, 32), labels.repeat(2), labels, labels)


@pytest.mark.parametrize("branch", ["shared", "copy", "earlier"])
@pytest.mark.parametrize("attack", ["fgsm", "features"])
def test_warp_loss_joins_any_recipe_without_changing_other_losses(branch, attack):
    overrides = [
        f"network.branch={branch}",
        "stages.episodes.losses.warp=4",
        f"stages.episodes.attack={attack}",
    ]
    recipe, batch = load_recipe("anrot-paper", overrides), create_episode()
    learner, stage = Learner(recipe, list("abc"), 32, "float32").eval(), recipe.stages["episodes"]
    views = create_views(learner, stage, batch, 0.01)
    losses = learner(stage, batch, *views)
    without_warp = learner(replace(stage, losses={"hellinger": 1}), batch, *views)
    torch.testing.assert_close(losses["hellinger"], without_warp["hellinger"])
    losses["warp"].backward()
    assert learner.backbone.stem[0].weight.grad.any()
    assert any(weight.grad is not None for weight in learner.backbone.last_stage.parameters()) == (
        branch == "shared"
    )
    assert learner.embedding_dim == (128 if branch == "earlier" else 256)


def test_decoder_learns_warps_of_unseen_images(dataset, tmp_path):
    overrides = ["network.backbone=conv4", "validation.count=0", "optimiser.name=adamw"]
    overrides.append("stages.classes.warps={ turns = true, shift = 0.125 }")
    recipe = load_recipe("flat", [*overrides, "stages.classes.batch=32"])
    records = np.array(dataset.records)
    records["pixels"][:, :4] = 255  # A bright top edge, so that rotations are detectable.
    dataset = replace(dataset, records=records)
    loop.train(recipe, dataset.select_classes(dataset.classes[:15]), None, tmp_path, steps=60)
    unseen = dataset.select_classes(dataset.classes[15:])
    errors = compute_warp_errors(
        RunDirectory(tmp_path).load_learner(), unseen.images(range(100)), WarpConfig()
    )
    assert errors[[0, 1, 3, 4]].max() < 0.3
    assert errors.max() < 1.3


@pytest.mark.parametrize(
    ("name", "backbone", "embedding_dim", "classes"),
    [
        ("flat-cub", "googlenet", 1024, 10),
        ("flat-mini", "wrn-28-10", 320, 15),
        ("flat-cross", "resnet18", 256, 20),
    ],
)
def test_published_recipes_train_and_finetune(
    cli, data_directory, tmp_path, name, backbone, embedding_dim, classes
):
    overrides = ["network.size=32", "network.pretrained=false", "stages.classes.batch=4"]
    options = [part for override in overrides for part in ("--set", override)]
    assert cli("train", name, "--data", data_directory, "-o", tmp_path, "--steps", 2, *options).status == 0
    trained = load_encoder(tmp_path / "encoder.safetensors")
    assert (trained.spec.name, len(trained.spec.trained_classes)) == (backbone, classes)
    assert RunDirectory(tmp_path).log.read_rows()[-1]["warp"] > 0
    examples = open_dataset(data_directory, split="all", photo_size=32).select_classes(["c00", "c01"])
    config = replace(load_recipe(name).finetune, epochs=1, batch=4)
    assert finetune(trained, examples, config)[1].weights.shape == (2, embedding_dim)


def test_published_schedule_divides_rate_by_ten(dataset):
    recipe = load_recipe("flat-cub")
    rates = [compute_learning_rate(recipe.optimizer, epoch, 300) for epoch in (0, 29, 30, 59, 60)]
    assert rates == pytest.approx([1e-3, 1e-3, 1e-4, 1e-4, 1e-5])
    assert (recipe.count_steps(128 * 23), recipe.stages["classes"].loss_weights) == (
        300 * 23,
        {"classes": 1, "warp": 4},
    )
    assert (
        load_recipe("flat", ["finetune.optimiser.clip=1"]).finetune.optimiser.learning_rate
        == Finetuning().optimiser.learning_rate
    )


def test_googlenet_loads_published_weights_and_new_layers_learn_faster(dataset, monkeypatch):
    reference = GoogLeNet(transform_input=True, init_weights=False).eval()
    monkeypatch.setattr(GoogLeNet_Weights, "get_state_dict", lambda *_, **__: reference.state_dict())
    recipe = load_recipe("flat-cub", ["network.size=64", "stages.classes.batch=2"])
    trainer = loop.Trainer(recipe, dataset, precision="float32")
    images = torch.rand(2, 3, 64, 64)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = reference((images - mean) / std)
    torch.testing.assert_close(reference.fc(trainer.learner.encoder.eval()(images)), expected)
    new_weights = [
        weight
        for group in trainer.optimizer.param_groups
        if group["lr_multiplier"] == 10
        for weight in group["params"]
    ]
    assert sorted(weight.numel() for weight in new_weights) == [1, 8, 8 * 2048, 20 * 1024]


def test_run_starts_from_encoder_of_another_run(dataset, tmp_path):
    overrides = ["network.backbone=conv4", "validation.count=0", "network.branch=earlier"]
    first, second = dataset.select_classes(dataset.classes[:5]), dataset.select_classes(dataset.classes[5:])
    loop.train(load_recipe("flat", overrides), first, None, tmp_path / "a", steps=1)
    overrides += [f"network.start={tmp_path}/a/encoder.safetensors", "network.branch=shared"]
    loop.train(
        load_recipe("flat", [*overrides, "network.learns=nothing"]), second, None, tmp_path / "b", steps=1
    )
    before, after = (RunDirectory(tmp_path / name).load_learner() for name in "ab")
    torch.testing.assert_close(after.encoder.state_dict(), before.encoder.state_dict(), atol=0, rtol=0)
    assert (after.encoder.spec.trained_classes, after.classes) == (dataset.classes, second.classes)


def test_branched_resnet_keeps_its_embeddings():
    original, images = create_encoder("resnet18", 32, []).encoder, torch.rand(2, 3, 32, 32)
    expected = original(images)
    branched, _, stage = prepare_for_training(original, [], branch="copy")
    torch.testing.assert_close(branched(images), expected)
    torch.testing.assert_close(stage(branched.network.forward_trunk(branched.preprocess(images))), expected)


def test_branch_requires_network_with_stages():
    with pytest.raises(HandfulError, match="timm's ResNets can branch"):
        create_encoder("test_vit", 32, [], branch="copy")


def test_balanced_sampler_draws_classes_equally_often(dataset):
    sampler = Sampler(dataset, 16, False, 0, torch.device("cpu"))
    stage = Stage({"classes": 1}, sampler="balanced", batch_size=8)
    class_counts = Counter(
        label
        for batch_index in range(10)
        for label in sampler.sample_batch(stage, batch_index).labels.tolist()
    )
    assert class_counts == dict.fromkeys(range(20), 4)


def test_imprinting_appends_class_means_minus_base_mean(dataset, encoder, monkeypatch):
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    base = CosineClassifier(torch.eye(18, 64), 7.0)
    classifier = imprint_weights(encoder.requires_grad_(False), dataset, base)
    directions = torch.nn.functional.normalize(encoder(dataset.images(range(len(dataset.labels)))))
    means = torch.stack([directions[dataset.labels == label].mean(0) for label in (18, 19)])
    means -= directions[(dataset.labels < 18) & (dataset.compute_ranks() < 12)].mean(0)
    torch.testing.assert_close(
        classifier.weights,
        torch.cat([base.weights, means / means.norm(dim=1, keepdim=True)]),
        atol=1e-3,
        rtol=0,
    )
    assert classifier.scale == 7


@pytest.mark.parametrize("frozen", [False, True])
def test_finetuning_lowers_loss_and_leaves_original_unchanged(dataset, encoder, frozen):
    before, images = (
        {key: value.clone() for key, value in encoder.state_dict().items()},
        dataset.images(range(100)),
    )
    config = Finetuning(steps=40, optimiser=Optimiser(rate=2e-3), frozen=frozen)
    tuned, classifier = finetune(encoder, dataset, config)

    def compute_loss(network, classifier):
        logits = classifier.scale * torch.nn.functional.normalize(network(images)) @ classifier.weights.T
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(dataset.labels[:100]))

    assert compute_loss(tuned, classifier) < compute_loss(encoder, imprint_weights(encoder, dataset)) - 0.05
    torch.testing.assert_close(encoder.state_dict(), before, atol=0, rtol=0)
    changed = {key for key, value in tuned.state_dict().items() if not torch.equal(value, before[key])}
    assert (bool(changed), any("running" in key for key in changed)) == (not frozen, False)


def test_evaluate_finetunes_on_same_episodes(cli, data_directory, encoder_config, monkeypatch):
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    command = [
        "evaluate",
        encoder_config["encoder"],
        "--weights",
        encoder_config["weights"],
        "--size",
        32,
        "--data",
        data_directory,
    ]
    command += ["--episodes", 4, "--queries", 3, "--noise", 0.3, "--json"]
    finetune_options = ["--finetune", "--set", "finetune.steps=1", "--set", "finetune.optimiser.rate=1e-12"]
    imprinted, tuned = (
        json.loads(cli(*command, *options).stdout) for options in (["--head", "imprint"], finetune_options)
    )
    for key in ("accuracy", "ci95", "clean_accuracy", "displacement"):
        assert tuned[key] == pytest.approx(imprinted[key], rel=1e-4)
    assert (tuned["head"], tuned["head_settings"]["steps"]) == ("finetuned", 1)
    assert "goes with --finetune" in cli(*command, *finetune_options[1:]).stderr


def test_accuracy_excludes_finetuning_examples(
    cli, train_directory, test_directory, encoder_config, encoder_options, tmp_path
):
    model_path = tmp_path / "model.safetensors"
    fitted = cli(
        "fit", train_directory, "-o", model_path, *encoder_options, "--finetune", "--set", "finetune.steps=5"
    )
    assert "cannot be estimated from examples that the encoder was tuned on" in fitted.stdout
    assert load(model_path).score(*list_files_and_labels(test_directory)) == 1
    assert Classifier(model_path).fit(train_directory).summary_.tuned_example_count == 12
    prior_temperature = load(model_path).model_.calibration_config.prior_temperature
    assert prior_temperature > 0
    assert "leaving out 12 example(s)" in cli("add", model_path, test_directory).stdout
    assert load(model_path).model_.calibration_config.prior_temperature == prior_temperature


def test_finetuning_is_independent_of_example_order(train_directory, encoder_config):
    files, labels = list_files_and_labels(train_directory)
    first, second = (
        Classifier(**encoder_config, finetune=Finetuning(steps=3))
        .fit(files[::step], labels[::step])
        .model_.encoder
        for step in (1, -1)
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)
    original = load_encoder(*encoder_config.values())
    assert not torch.equal(first.network.bn1.weight, original.network.bn1.weight)
