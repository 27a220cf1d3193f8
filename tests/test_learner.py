"""Backbones, losses and training views."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from image_generation import list_files_and_labels
from torch.distributions import Independent, Normal, kl_divergence

from handful import Classifier, HandfulError
from handful._utils import tensor_file
from handful.encoders.backbones import BACKBONES
from handful.encoders.encoder import Encoder
from handful.encoders.factory import create_encoder
from handful.encoders.files import load_encoder, save_encoder
from handful.inference.torch_engine import TorchEngine
from handful.training.augmentation import Batch, augment_images
from handful.training.learner import Learner
from handful.training.losses import LOSSES, LossContext, LossInputs, create_loss
from handful.training.recipe import Finetuning, Stage
from handful.training.recipe_files import load_recipe, parse_recipe
from handful.training.views import create_views

CLASSES = ["a", "b", "c"]


@pytest.fixture
def batch():
    torch.manual_seed(0)
    labels = torch.arange(3).repeat_interleave(2)
    return Batch(torch.rand(12, 3, 16, 16), labels.repeat(2), labels, labels)


@pytest.mark.parametrize(
    ("name", "attention", "count"),
    [
        ("resnet12-narrow", False, 1_534_080),
        ("resnet12-narrow", True, 1_547_498),
        ("resnet12", False, 12_424_320),
        ("wrn-28-10", False, 36_472_784),
        ("conv4", False, 112_832),
    ],
)
def test_backbones_have_expected_parameter_counts(name, attention, count):
    assert sum(weight.numel() for weight in BACKBONES[name](attention).parameters()) == count


@pytest.mark.parametrize(
    ("name", "attention", "gaussian"),
    [*((name, flag, flag) for name in BACKBONES for flag in (False, True)), ("test_vit", False, True)],
)
def test_new_encoder_matches_after_save_and_in_engine(tmp_path, name, attention, gaussian):
    torch.manual_seed(0)
    images = torch.rand(3, 3, 32, 32)
    encoder, embedding_dim, _ = create_encoder(name, 32, CLASSES, attention, gaussian)
    encoder.train()(images)  # Moves the batch norms' statistics.
    save_encoder(encoder.eval(), tmp_path / "e.safetensors")
    loaded = load_encoder(tmp_path / "e.safetensors")
    assert loaded.spec == encoder.spec
    with torch.no_grad():
        engine_output = TorchEngine(loaded, "float32").run(Encoder.forward, images)
        torch.testing.assert_close(engine_output, encoder(images), atol=1e-4, rtol=1e-3)
    assert engine_output.shape == (3, embedding_dim * (1 + gaussian))


@pytest.mark.parametrize("name", ["prototype", "density", "hellinger", "hellinger-printed", "kl", "prior"])
def test_losses_match_their_definitions(batch, name):
    inputs, loss = (
        LossInputs(batch, 0.5 * torch.randn(12, 8), 4),
        create_loss(LOSSES[name], LossContext(4, 3, 16)),
    )
    mean, variance = inputs.outputs[:, :4], inputs.outputs[:, 4:].exp()
    pairs = mean[:6].view(3, 2, 4)
    classes = Normal(pairs.mean(1), (variance[:6].view(3, 2, 4).mean(1) + pairs.var(1, correction=0)).sqrt())
    queries = Normal(mean[6:, None], variance[6:, None].sqrt())

    def compute_overlap(p, q):
        total = p.variance + q.variance
        return ((2 * p.scale * q.scale / total).sqrt() * (-((p.loc - q.loc) ** 2) / (4 * total)).exp()).prod(
            -1
        )

    logits = {
        "prototype": -(queries.loc - classes.loc).square().sum(2),
        "density": Independent(classes, 1).log_prob(inputs.latents[6:, None]),
        "hellinger": compute_overlap(queries, classes).log(),
        "hellinger-printed": -(1 - compute_overlap(queries, classes)).sqrt(),
        "kl": -kl_divergence(queries, classes).sum(2),
    }
    if name == "prior":
        expected = -2 * compute_overlap(Normal(mean, variance.sqrt()), Normal(0.0, 1.0)).log().mean() / 4
    else:
        scale = loss.log_scale.exp() if hasattr(loss, "log_scale") else 1
        expected = F.cross_entropy(scale * logits[name], batch.query_labels)
    torch.testing.assert_close(loss(inputs), expected)


@pytest.mark.parametrize("size", [16, 32, 84])
def test_reconstruction_decoder_returns_image_size(size):
    loss = create_loss(LOSSES["reconstruction"], LossContext(8, 3, size))
    assert loss.decode(torch.randn(2, 8), size).shape == (2, 3, size, size)


@pytest.mark.parametrize("backbone", ["conv4", "resnet12-narrow"])
@pytest.mark.parametrize(
    ("attack", "random_start"), [("fgsm", False), ("fgsm", True), ("pgd", True), ("features", False)]
)
def test_attacked_view_raises_loss_within_epsilon(batch, backbone, attack, random_start):
    recipe = load_recipe("anrot-paper", [f"network.backbone={backbone}"])
    learner = Learner(recipe, CLASSES, 16, "float32")
    stage = replace(recipe.stages["episodes"], attack=attack, random_start=random_start, attack_steps=3)
    views, feature_perturbation = create_views(learner, stage, batch, 0.02)
    clean, noisy, attacked = views.split(12)
    assert torch.equal(clean, batch.images)
    assert float((noisy - clean).std()) == pytest.approx(0.05, rel=0.1)
    assert 0 <= views.min() <= views.max() <= 1
    perturbation = attacked - clean if feature_perturbation is None else feature_perturbation[24:]
    assert float(perturbation.abs().max()) == pytest.approx(0.02, abs=1e-6)
    assert feature_perturbation is None or not feature_perturbation[:24].any()
    assert all(weight.grad is None for weight in learner.parameters())
    before = learner(stage, batch, clean, None)["hellinger"]
    assert (
        learner(stage, batch, attacked, None if feature_perturbation is None else perturbation)["hellinger"]
        > before
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.classes.losses.helinger=1", "Did you mean 'hellinger'"),
        ("stages.classes.losses.prototype=1", "sampler = 'episodes'"),
        ("stages.classes.losses.prior=1", "gaussian = true"),
        ("stages.classes.losses.rotation=1", "'rotation' needs turned above 0"),
        ("stages.classes.losses.anchor=1", "'anchor' needs network.start"),
        (
            "stages.classes={ views = ['attacked'], losses = { classes = 0, warp = 1 } }",
            "a loss besides warp",
        ),
        ("network.backbone=resnet18", "attention = false"),
        ("network.pretrained=true", "no pretrained"),
    ],
)
def test_incompatible_recipe_settings_raise(override, message):
    with pytest.raises(HandfulError, match=message):
        Learner(load_recipe("supervised", [override]), CLASSES, 16, "float32")


def test_augmentation_is_crop_of_reflection_padding(batch):
    padded = torch.cat([batch.images[..., :2].flip(3), batch.images, batch.images[..., -2:].flip(3)], 3)
    padded = torch.cat([padded[:, :, :2].flip(2), padded, padded[:, :, -2:].flip(2)], 2)
    crops = set()
    for result, source in zip(augment_images(batch.images, Stage({"classes": 1})), padded, strict=True):
        (crop,) = [
            (top, left, is_flipped)
            for top in range(5)
            for left in range(5)
            for is_flipped in (False, True)
            if torch.equal(
                result.flip(2) if is_flipped else result, source[:, top : top + 16, left : left + 16]
            )
        ]
        crops.add(crop)
    assert len(crops) > 6


def test_inference_options_change_embedding_but_not_training():
    def create_learner(*overrides):
        torch.manual_seed(0)
        return Learner(load_recipe("robust", overrides), CLASSES, 16, "float32").eval()

    with_options, without_options = (
        create_learner(),
        create_learner("network.mirrored=false", "network.joined=false"),
    )
    images = torch.rand(3, 3, 16, 16)
    torch.testing.assert_close(with_options.embed(images), without_options.embed(images))
    last_block, first_block = with_options.encoder(images).chunk(2, 1)
    torch.testing.assert_close(
        last_block, (without_options.encoder(images) + without_options.encoder(images.flip(3))) / 2
    )
    del without_options.encoder.network.last_stage[1]
    torch.testing.assert_close(
        first_block, (without_options.encoder(images) + without_options.encoder(images.flip(3))) / 2
    )
    with pytest.raises(HandfulError, match="several blocks"):
        create_learner("network.backbone=conv4")


@pytest.mark.parametrize("name", ["strong", "robust"])
def test_bundled_encoder_records_recipe_and_can_be_finetuned(name, train_directory, test_directory):
    path = Path(__file__).parents[1] / "encoders" / f"{name}.safetensors"
    with tensor_file.open_tensor_file(path) as file:
        request = file.header["training"]["request"]
    assert (parse_recipe(request["recipe"]), request["seed"]) == (load_recipe(name), 0)
    for finetune in (False, Finetuning(steps=2)):
        assert (
            Classifier(path, finetune=finetune)
            .fit(train_directory)
            .score(*list_files_and_labels(test_directory))
            == 1
        )
