"""Each recipe and each kind of fit passes a check of learning, and fails it when learning is disabled."""

import functools
import json
from contextlib import nullcontext
from importlib.resources import files

import pytest
import torch
from image_generation import write_image_dataset
from pattern_task import BASE_FREQUENCIES, IMAGE_SIZE, NOVEL_FREQUENCIES, write_pattern_dataset
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from handful import (
    Classifier,
    Encoder,
    Evaluator,
    Head,
    Perturbation,
    load,
    load_recipe,
    open_dataset,
    register_backbone,
    save_encoder,
    train,
)

# Each threshold lies about midway between the results with and without learning. Chance accuracy is 0.2.
MIN_ACCURACY = 0.65
MIN_ATTACKED_ACCURACY = 0.4
MAX_RECONSTRUCTION_ERROR = 0.155
EPSILON = 8 / 255
# Without updates only the batch-norm statistics change, and these steps bring them within 5% of their limit.
STEPS_WITHOUT_LEARNING = 30

# `joined` needs a larger backbone, and `pretrained` a download.
NETWORK_OVERRIDES = [
    "network.backbone=conv4",
    f"network.size={IMAGE_SIZE}",
    "network.pretrained=false",
    "network.joined=false",
]
EPISODE_OVERRIDES = ["stages.episodes.way=5", "stages.episodes.shot=2", "stages.episodes.queries=2"]
# The published rate is too high for an untrained Conv-4, and its decay interval too short for 130 steps.
PUBLISHED_FLAT_OVERRIDES = [
    "steps=130",
    "epochs=0",
    "stages.classes.batch=16",
    "optimiser.rate=3e-4",
    "optimiser.every=0.9",
]
# Attention doubles the time of a step, so only `supervised`, `flat` and `anrot` keep it.
RECIPE_OVERRIDES = {
    "supervised": ["steps=30", "stages.classes.batch=32"],
    "strong": ["steps=40", "stages.classes.batch=32"],
    "protonet": ["steps=100", *EPISODE_OVERRIDES],
    "hela-vfa": ["steps=130", "network.attention=false", *EPISODE_OVERRIDES],
    "flat": ["steps=30", "stages.classes.batch=24"],
    "flat-cub": PUBLISHED_FLAT_OVERRIDES,
    "flat-mini": PUBLISHED_FLAT_OVERRIDES,
    "flat-cross": PUBLISHED_FLAT_OVERRIDES,
    "robust": ["steps=45", "stages.attacked.batch=32"],
    "anrot": ["steps=40", "stages.small.batch=32", "stages.classes.batch=32", *EPISODE_OVERRIDES],
    "anrot-paper": [
        "steps=150",
        "network.attention=false",
        "stages.episodes.epsilon=4/255",
        *EPISODE_OVERRIDES,
    ],
    "robust-fit": ["steps=80", "optimiser.rate=5e-3", f"stages.attacked.epsilon={EPSILON}"],
    "vae": ["steps=120", "stages.images.batch=16"],
}
EPSILON_BY_RECIPE = {"robust": EPSILON, "anrot": EPSILON, "anrot-paper": 4 / 255}
CLEAN_RECIPES = [name for name in RECIPE_OVERRIDES if name not in [*EPSILON_BY_RECIPE, "robust-fit", "vae"]]
INDUCTIVE_HEADS_WITHOUT_VARIANCE = [
    "hellinger",
    "hellinger-shared",
    "prototype",
    "simpleshot",
    "matching",
    "imprint",
    "linear",
    "cosine",
]
HEADS_AND_RECIPES = [
    *((head, "supervised") for head in INDUCTIVE_HEADS_WITHOUT_VARIANCE),
    ("hellinger-learnt", "anrot"),
]

with_and_without_learning = pytest.mark.parametrize(
    "is_learning", [True, False], ids=["learning", "not_learning"]
)
with_and_without_adversarial_training = pytest.mark.parametrize(
    ("is_learning", "view"),
    [(True, "attacked"), (False, "attacked"), (True, "clean")],
    ids=["learning", "not_learning", "learning_without_attack"],
)


def set_learning(is_learning):
    """Return a context in which no optimiser changes a weight, unless `is_learning`.

    An optimiser skips parameters without a gradient. Batch-norm statistics still update.
    """
    if is_learning:
        return nullcontext()
    return register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad(set_to_none=True))


@register_backbone("non-robust-spectrum")
class NonRobustNetwork(nn.Module):
    """The luminance spectrum, which solves the task, plus a learnt response to a checkerboard.

    Clean images hold almost no checkerboard, so only training on attacked images removes that response.
    """

    def __init__(self):
        super().__init__()
        embedding_dim = IMAGE_SIZE * (IMAGE_SIZE // 2 + 1) - 1  # The spectrum without its constant term.
        weights = torch.randn(3, embedding_dim, generator=torch.Generator().manual_seed(0))
        self.checkerboard_weights = nn.Parameter(0.02 * weights)

    def forward(self, images):
        spectrum = torch.fft.rfft2(images.float(), norm="forward")
        checkerboard_amplitudes = spectrum[:, :, images.shape[2] // 2, -1].real
        luminance_amplitudes = spectrum.mean(1).abs().flatten(1)[:, 1:]
        return luminance_amplitudes + 50 * checkerboard_amplitudes @ self.checkerboard_weights.float()


def open_image_directory(directory):
    return open_dataset(directory, split="all", photo_size=IMAGE_SIZE)


def measure_few_shot_accuracy(encoder_path, dataset, epsilon=0):
    """Return the 5-way 5-shot accuracy, under PGD if `epsilon` is above 0."""
    evaluator = Evaluator(encoder_path, dataset, shot=5, queries=10, episodes=3 if epsilon else 30)
    attack = Perturbation("pgd", epsilon, steps=5) if epsilon else None
    return evaluator.run("prototype", attack).accuracy / 100


@pytest.fixture(scope="module")
def base_dataset(tmp_path_factory):
    return open_image_directory(write_pattern_dataset(tmp_path_factory.mktemp("base"), BASE_FREQUENCIES, 40))


@pytest.fixture(scope="module")
def support_directory(tmp_path_factory):
    return write_pattern_dataset(tmp_path_factory.mktemp("support"), NOVEL_FREQUENCIES, 5, seed=1)


@pytest.fixture(scope="module")
def tuning_directory(tmp_path_factory):
    return write_pattern_dataset(tmp_path_factory.mktemp("tuning"), NOVEL_FREQUENCIES, 12, seed=2)


@pytest.fixture(scope="module")
def query_directory(tmp_path_factory):
    return write_pattern_dataset(tmp_path_factory.mktemp("query"), NOVEL_FREQUENCIES, 20, seed=3)


@pytest.fixture(scope="module")
def novel_dataset(query_directory):
    return open_image_directory(query_directory)


@pytest.fixture(scope="module")
def train_encoder(tmp_path_factory, base_dataset):
    """Return a function that runs a recipe on the base classes once, and returns the path of its encoder."""

    @functools.cache
    def run_recipe(recipe_name, is_learning, *overrides):
        recipe = load_recipe(recipe_name, [*NETWORK_OVERRIDES, *RECIPE_OVERRIDES[recipe_name], *overrides])
        step_count = None if is_learning else STEPS_WITHOUT_LEARNING
        output_directory = tmp_path_factory.mktemp(recipe_name)
        with set_learning(is_learning):
            train(recipe, base_dataset, output=output_directory, steps=step_count)
        return output_directory / "encoder.safetensors"

    return run_recipe


@pytest.fixture(scope="module")
def non_robust_encoder_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("non-robust") / "encoder.safetensors"
    save_encoder(Encoder.from_module(NonRobustNetwork(), size=IMAGE_SIZE), path)
    return path


def test_every_built_in_recipe_has_a_learning_check():
    recipe_paths = files("handful").rglob("recipes/*.toml")
    assert {path.stem for path in recipe_paths} == set(RECIPE_OVERRIDES)


@with_and_without_learning
@pytest.mark.parametrize("recipe_name", CLEAN_RECIPES)
def test_recipe_learns_novel_classes(recipe_name, is_learning, train_encoder, novel_dataset):
    accuracy = measure_few_shot_accuracy(train_encoder(recipe_name, is_learning), novel_dataset)
    assert (accuracy > MIN_ACCURACY) == is_learning


@with_and_without_learning
@pytest.mark.parametrize("recipe_name", EPSILON_BY_RECIPE)
def test_adversarial_recipe_learns_novel_classes_under_attack(
    recipe_name, is_learning, train_encoder, novel_dataset
):
    encoder_path = train_encoder(recipe_name, is_learning)
    accuracy = measure_few_shot_accuracy(encoder_path, novel_dataset)
    attacked_accuracy = measure_few_shot_accuracy(encoder_path, novel_dataset, EPSILON_BY_RECIPE[recipe_name])
    assert (accuracy > MIN_ACCURACY) == is_learning
    assert (attacked_accuracy > MIN_ATTACKED_ACCURACY) == is_learning


@with_and_without_adversarial_training
def test_robust_fit_recipe_raises_accuracy_under_attack(
    is_learning, view, train_encoder, non_robust_encoder_path, novel_dataset
):
    encoder_path = train_encoder(
        "robust-fit", is_learning, f"network.start={non_robust_encoder_path}", f"stages.attacked.views={view}"
    )
    attacked_accuracy = measure_few_shot_accuracy(encoder_path, novel_dataset, EPSILON)
    assert measure_few_shot_accuracy(encoder_path, novel_dataset) > MIN_ACCURACY
    assert (attacked_accuracy > MIN_ACCURACY) == (is_learning and view == "attacked")


@with_and_without_learning
def test_vae_recipe_learns_to_reconstruct(is_learning, tmp_path):
    """Use smooth images, because the decoder needs many more steps to reconstruct plaids."""
    class_sizes = {f"color{index}": 4 for index in range(50)}
    dataset = open_image_directory(write_image_dataset(tmp_path / "images", class_sizes, size=IMAGE_SIZE))
    recipe = load_recipe("vae", [*NETWORK_OVERRIDES, *RECIPE_OVERRIDES["vae"]])
    with set_learning(is_learning):
        train(recipe, dataset, output=tmp_path / "run")
    last_row = json.loads((tmp_path / "run" / "log.jsonl").read_text().splitlines()[-1])
    assert (last_row["reconstruction"] < MAX_RECONSTRUCTION_ERROR) == is_learning


@with_and_without_learning
@pytest.mark.parametrize(("head", "recipe_name"), HEADS_AND_RECIPES)
def test_plain_fit_needs_trained_encoder(
    head, recipe_name, is_learning, train_encoder, support_directory, query_directory
):
    model = Classifier(train_encoder(recipe_name, is_learning), head).fit(support_directory)
    assert (model.score(query_directory) > MIN_ACCURACY) == is_learning


class LabelIgnoringHead(Head):
    """A head whose class prototypes all equal the mean of all support embeddings."""

    def fit(self, support):
        return {"means": support.embeddings.mean(1, keepdim=True).repeat(1, support.class_count, 1)}

    def score(self, state, queries):
        return queries @ state["means"].mT


def test_plain_fit_needs_head_that_reads_labels(train_encoder, support_directory, query_directory):
    model = Classifier(train_encoder("supervised", True), LabelIgnoringHead()).fit(support_directory)
    assert model.score(query_directory) < MIN_ACCURACY


@pytest.fixture
def fit_tuned_model(cli, tuning_directory, tmp_path):
    """Return a function that runs `handful fit`, since only `--set` shortens a robust fit reproducibly.

    The prototype head gains the least from an untrained encoder.
    """

    def run_fit(encoder_path, is_learning, option, overrides):
        model_path = tmp_path / "model.safetensors"
        options = ["--encoder", encoder_path, "--head", "prototype", option]
        options += [f"--set={override}" for override in overrides]
        with set_learning(is_learning):
            result = cli("fit", tuning_directory, "-o", model_path, *options)
        assert result.status == 0, result.stderr
        return load(model_path)

    return run_fit


@with_and_without_learning
def test_finetune_trains_untrained_encoder(is_learning, fit_tuned_model, train_encoder, query_directory):
    overrides = ["finetune.steps=60", "finetune.optimiser.rate=3e-3"]
    model = fit_tuned_model(train_encoder("protonet", False), is_learning, "--finetune", overrides)
    assert (model.score(query_directory) > MIN_ACCURACY) == is_learning


def measure_attacked_accuracy(model, dataset, epsilon, step_count=5):
    """Return a classifier's accuracy under a PGD attack that shares no code with its training."""
    assert list(model.classes_) == dataset.classes
    module, targets = model.to_module(), torch.from_numpy(dataset.labels)
    images = dataset.images(range(len(targets)))
    is_target = torch.nn.functional.one_hot(targets).bool()
    attacked = images.clone()
    for _ in range(step_count):
        logits = module(attacked.requires_grad_())
        margins = logits[is_target] - logits.masked_fill(is_target, -torch.inf).amax(1)
        (gradient,) = torch.autograd.grad(margins.sum(), attacked)
        attacked = attacked.detach() - epsilon / 2 * gradient.sign()
        attacked = attacked.clamp(images - epsilon, images + epsilon).clamp(0, 1)
    return float((module(attacked).argmax(1) == targets).float().mean())


@with_and_without_adversarial_training
def test_robust_fit_raises_accuracy_under_attack(
    is_learning, view, fit_tuned_model, non_robust_encoder_path, query_directory, novel_dataset
):
    overrides = [*RECIPE_OVERRIDES["robust-fit"], f"stages.attacked.views={view}"]
    model = fit_tuned_model(non_robust_encoder_path, is_learning, "--robust", overrides)
    attacked_accuracy = measure_attacked_accuracy(model, novel_dataset, EPSILON)
    assert model.score(query_directory) > MIN_ACCURACY
    assert (attacked_accuracy > MIN_ACCURACY) == (is_learning and view == "attacked")
