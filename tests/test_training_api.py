"""Training with a user's losses, networks, callbacks and trackers."""

import copy
import json
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from accelerate import Accelerator, tracking
from accelerate.state import AcceleratorState, GradientState, PartialState
from image_generation import list_files_and_labels, write_image_dataset
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import handful
from handful import Callback, Classifier, Encoder, HandfulError, Loss, load_recipe, open_dataset, train
from handful.encoders.backbones import CUSTOM_BACKBONES
from handful.heads.registry import HEADS
from handful.perturbations.warps import warp_images
from handful.training import loop
from handful.training.losses import LOSSES

SMALL_OVERRIDES = {
    "network": {"size": 16, "backbone": "conv4", "attention": False},
    "validation": {"episodes": 4, "count": 2},
    "optimiser.name": "adamw",
    "stages.classes.batch": 8,
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    class_sizes = {f"c{index}": 8 for index in range(20)}
    return write_image_dataset(tmp_path_factory.mktemp("classes"), class_sizes, size=16)


@pytest.fixture
def train_small(data_directory):
    splits = [open_dataset(data_directory, split=split, photo_size=16) for split in ("train", "val")]

    def run_training(overrides=(), output=None, **options):
        recipe = load_recipe("supervised", [SMALL_OVERRIDES, dict(overrides)])
        return train(recipe, *splits, output, **{"steps": 4} | options)

    return run_training


@pytest.fixture(autouse=True)
def restore_registries():
    snapshots = [(registry, dict(registry)) for registry in (LOSSES, HEADS, CUSTOM_BACKBONES)]
    yield
    for registry, entries in snapshots:
        registry.clear()
        registry.update(entries)


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


class ViewNetwork(nn.Module):
    """It has dropout and batch norm, takes one size, and its `view` fails on channels-last maps."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.1))
        self.projection = nn.Linear(64, 12)

    def forward(self, images):
        return self.projection(self.layers(images).view(len(images), -1))


class NormLoss(Loss):
    def forward(self, inputs):
        return inputs.embeddings.square().mean()


class CenterLoss(Loss):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def setup(self, context):
        self.centers = nn.Parameter(torch.zeros(context.class_count, context.embedding_dim))

    def forward(self, inputs):
        return (inputs.embeddings - self.centers[inputs.labels]).abs().pow(self.power).mean()


class UserWarpLoss(Loss):
    def setup(self, context):
        self.branch = context.create_branch()
        self.decoder = nn.Linear(2 * context.branch_dim, 8)

    def get_branch(self):
        return self.branch

    def create_pairs(self, batch, stage):
        homographies = stage.warps.sample(len(batch.images)).to(batch.images.device)
        return warp_images(batch.images, homographies), stage.warps.compute_targets(homographies)

    def forward(self, inputs):
        return F.mse_loss(
            self.decoder(torch.cat([inputs.features, inputs.paired_features], 1)), inputs.targets
        )


class UserAnchorLoss(Loss):
    def setup(self, context):
        self.teacher = context.create_teacher()

    def compute_targets(self, batch):
        return self.teacher(batch.images)

    def forward(self, inputs):
        return (F.normalize(inputs.embeddings) - F.normalize(inputs.targets)).square().sum(1).mean()


class UserRotationLoss(Loss):
    def setup(self, context):
        self.decoder = nn.Linear(context.embedding_dim, 4)

    def forward(self, inputs):
        return inputs.cross_entropy(self.decoder(inputs.embeddings), inputs.batch.rotations)


class Recorder(Callback):
    def __init__(self, loss_name="classes"):
        self.loss_name, self.events = loss_name, []

    def on_train_start(self, state):
        self.events.append(("start", state.step))

    def on_step_end(self, state):
        self.events.append(("step", state.step))

    def on_validation(self, state):
        self.events.append(("validation", state.step))

    def on_train_end(self, state):
        self.events.append(("end", state.step))
        self.metrics, self.encoder, self.loss = (
            state.metrics,
            state.copy_encoder(),
            state.copy_loss(self.loss_name),
        )


@dataclass
class StopAtStep(Callback):
    step: int

    def on_step_end(self, state):
        state.should_stop = state.step == self.step


class MemoryTracker(tracking.GeneralTracker):
    name, requires_logging_directory, tracker = "memory", False, None

    def __init__(self):
        super().__init__()
        self.rows, self.is_finished = {}, False

    def store_init_configuration(self, values):
        self.config = values

    @tracking.on_main_process
    def log(self, values, step=None):
        self.rows[step] = values

    def finish(self):
        self.is_finished = True


def test_loss_class_is_added_to_recipe_and_minimized(train_small):
    norms = []
    for overrides in ({"stages.classes.losses.NormLoss": 1e-9}, {}):
        train_small(overrides, steps=12, losses=[NormLoss], callbacks=[recorder := Recorder()])
        norms.append(recorder.metrics["NormLoss"])
    assert norms[1] < 0.8 * norms[0]


def test_loss_instance_is_copied_and_copy_is_trained(train_small, tmp_path):
    loss, recorder = CenterLoss(power=2), Recorder("center")
    train_small(
        {"stages.classes.losses.center": 0.5}, tmp_path, losses={"center": loss}, callbacks=[recorder]
    )
    metrics = recorder.metrics
    assert metrics["loss"] == pytest.approx(metrics["classes"] + 0.5 * metrics["center"])
    assert (list(loss.parameters()), bool(recorder.loss.centers.any())) == ([], True)
    with pytest.raises(HandfulError, match=r"losses\.center\.power was 2, now 1"):
        train_small({"stages.classes.losses.center": 0.5}, tmp_path, losses={"center": CenterLoss(1)})


@pytest.mark.parametrize(
    ("name", "loss_class", "overrides"),
    [
        ("warp", UserWarpLoss, {"network.branch": "copy"}),
        ("warp", UserWarpLoss, {}),
        ("anchor", UserAnchorLoss, {}),
        ("rotation", UserRotationLoss, {"stages.classes.turned": 0.5}),
    ],
)
def test_user_loss_reproduces_built_in_loss(train_small, name, loss_class, overrides):
    handful.register_loss("user")(loss_class)
    overrides |= {"stages.classes.views": ["clean", "attacked"], "validation.count": 0}
    initial_encoder, metrics = train_small(steps=1).encoder, []
    for loss_name in (name, "user"):
        weights, recorder = {f"stages.classes.losses.{loss_name}": 1}, Recorder()
        train_small(overrides | weights, steps=2, encoder=initial_encoder, callbacks=[recorder])
        metrics.append([recorder.metrics[key] for key in (loss_name, "loss", "gradient_norm")])
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-2 if name == "anchor" else 0, abs=0)


def test_each_loss_gets_features_of_its_own_pairs(train_small):
    class IdentityPairLoss(Loss):
        def create_pairs(self, batch, stage):
            return batch.images, None

        def forward(self, inputs):
            return F.mse_loss(inputs.features, inputs.paired_features)

    overrides = {"network.branch": "copy", "stages.classes.losses.warp": 1}
    train_small(overrides, losses=[IdentityPairLoss], callbacks=[recorder := Recorder()])
    assert recorder.metrics["IdentityPairLoss"] < 1e-6 < recorder.metrics["warp"]


def test_recipe_names_registered_backbone_loss_and_head(train_small, tmp_path):
    scored_shapes = []

    @handful.register_head("manhattan")
    class ManhattanHead(handful.Head):
        def fit(self, support):
            return {"means": support.means}

        def score(self, state, queries):
            scored_shapes.append(queries.shape[-1])
            return -torch.cdist(queries, state["means"], p=1)

    @handful.register_loss("manhattan")
    class ManhattanLoss(Loss):
        requires_episodes = True

        def forward(self, inputs):
            return F.cross_entropy(
                -torch.cdist(inputs.queries, inputs.support.means[0], p=1), inputs.query_labels
            )

    handful.register_backbone("view")(ViewNetwork)
    overrides = {
        "network.backbone": "view",
        "validation.head": "manhattan",
        "stages.classes.losses.manhattan": 1,
    }
    with pytest.raises(HandfulError, match="sampler = 'episodes'"):
        train_small(overrides)
    result = train_small(overrides | {"stages.classes": {"sampler": "episodes", "queries": 2}}, tmp_path)
    assert (read_log(tmp_path)[-1]["manhattan"] > 0, set(scored_shapes)) == (True, {12})
    assert_equal_weights(handful.load_encoder(tmp_path / "encoder.safetensors"), result.encoder)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("wrap", [False, True])
def test_user_network_trains_with_every_feature_and_is_unchanged(train_small, monkeypatch, wrap, precision):
    monkeypatch.setenv("HANDFUL_PRECISION", precision)
    torch.manual_seed(0)
    original = copy.deepcopy(network := ViewNetwork())
    stage = {
        "losses": {"anchor": 1, "warp": 1, "prior": 0.1, "reconstruction": 1},
        "views": ["noisy", "attacked", "warped"],
        "zoom": 0.5,
    }
    overrides = {"network.gaussian": True, "stages.classes": stage}
    result = train_small(overrides, encoder=Encoder.from_module(network, 16) if wrap else network)
    assert result.encoder(torch.rand(2, 3, 16, 16)).shape == (2, 24)
    assert not torch.equal(result.encoder.network.backbone.projection.weight, original.projection.weight)
    assert_equal_weights(network, original)
    assert (network.training, network.projection.weight.grad) == (True, None)


@pytest.mark.parametrize(
    "options", [{"finetune": handful.Finetuning(steps=2)}, {"robust": True, "minutes": 0.001}]
)
def test_fit_tunes_copy_of_user_network(train_directory, options):
    torch.manual_seed(0)
    original = copy.deepcopy(network := ViewNetwork())
    classifier = Classifier(Encoder.from_module(network, 16), **options).fit(train_directory)
    assert classifier.score(*list_files_and_labels(train_directory)) > 0.9
    assert not torch.equal(classifier.model_.encoder.network.projection.weight, original.projection.weight)
    assert_equal_weights(network, original)


class VectorLoss(Loss):
    def forward(self, inputs):
        return inputs.embeddings.mean(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"losses": [nn.MSELoss()]}, "must subclass handful.Loss"),
        ({"losses": [CenterLoss]}, "'CenterLoss' cannot be built without arguments"),
        ({"losses": [VectorLoss]}, r"'VectorLoss' must return a scalar tensor, got the shape \[8\]"),
        ({"losses": [NormLoss, NormLoss()]}, "repeats a name"),
        ({"losses": {"loss": NormLoss}}, "reserved"),
        ({"callbacks": [Recorder]}, "handful.Callback instances"),
        ({"encoder": Encoder.from_module(nn.Flatten(), 8)}, "takes 8 pixels, but the run has 16"),
        ({"log_with": "tensorbord"}, "Did you mean 'tensorboard'"),
        ({"log_with": "tensorboard"}, "`output` cannot be None"),
    ],
)
def test_invalid_component_raises(train_small, options, message):
    with pytest.raises(HandfulError, match=message):
        train_small(**options)


def test_in_memory_run_equals_run_with_directory(train_small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = train_small(callbacks=[recorder := Recorder()])
    assert not list(tmp_path.iterdir())
    assert recorder.events == [
        *(("start", 0), ("step", 1), ("step", 2), ("validation", 2)),
        *(("step", 3), ("step", 4), ("validation", 4), ("end", 4)),
    ]
    assert train_small(output="run").best == result.best
    assert_equal_weights(handful.load_encoder("run/encoder.safetensors"), result.encoder)


def test_stopped_run_saves_encoder_and_resumes(train_small, tmp_path):
    overrides = {"validation.count": 0}
    stopped = train_small(overrides, tmp_path, callbacks=[StopAtStep(3), StopAtStep(4)])
    assert (stopped.step, stopped.steps, read_log(tmp_path)[-1]["step"]) == (3, 4, 3)
    assert_equal_weights(handful.load_encoder(tmp_path / "encoder.safetensors"), stopped.encoder)
    resumed = train_small(overrides, tmp_path, callbacks=[recorder := Recorder()])
    assert recorder.events == [("start", 3), ("step", 4), ("end", 4)]
    assert_equal_weights(resumed.encoder, train_small(overrides).encoder)


@pytest.mark.parametrize("gaussian", [False, True])
def test_frozen_parameters_of_user_network_are_not_trained(train_small, gaussian):
    network = nn.Sequential(
        nn.Conv2d(3, 4, 3).requires_grad_(False), nn.Conv2d(4, 4, 3), nn.AdaptiveAvgPool2d(2)
    )
    trained = train_small({"network.gaussian": gaussian}, encoder=network).encoder.network
    trained = trained.backbone if gaussian else trained
    assert torch.equal(trained[0].weight, network[0].weight)
    assert not torch.equal(trained[1].weight, network[1].weight)


EDITABLE_SOURCE = """
import handful, torch
EXPONENT = 2

def compute_penalty(embeddings):
    return embeddings.abs().pow(EXPONENT).mean()

@handful.register_loss("penalty")
class PenaltyLoss(handful.Loss):
    def forward(self, inputs):
        return compute_penalty(inputs.embeddings)

@handful.register_backbone("editable")
def create_network():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3, padding=1), torch.nn.LeakyReLU(0.1))
"""


@pytest.mark.parametrize(
    ("old", "new", "component"),
    [("= 2", "= 3", "losses.penalty"), ("mean()", "sum()", "losses.penalty"), ("0.1", "0.2", "network")],
)
def test_run_resumes_only_with_unchanged_user_code(train_small, tmp_path, old, new, component):
    overrides = {"network.backbone": "editable", "stages.classes.losses.penalty": 1, "validation.count": 0}
    exec(EDITABLE_SOURCE, {"__name__": "__main__"})
    train_small(overrides, tmp_path, callbacks=[StopAtStep(2)])
    exec(EDITABLE_SOURCE.replace(old, new), {"__name__": "__main__"})
    with pytest.raises(HandfulError, match=f"the code of {component} was"):
        train_small(overrides, tmp_path)
    exec(f"# An unrelated edit.\n{EDITABLE_SOURCE}", {"__name__": "components"})
    assert train_small(overrides, tmp_path).step == 4


def test_callback_stops_run_at_validation(train_small):
    class StopAtValidation(Callback):
        def on_validation(self, state):
            state.should_stop = "val_accuracy" in state.metrics

    assert train_small(callbacks=[StopAtValidation()]).step == 2


class DisruptiveCallback(Callback):
    def on_step_end(self, state):
        torch.manual_seed(state.step)
        encoder = state.copy_encoder()
        state.metrics["norm"] = encoder.train()(torch.rand(4, 3, 16, 16)).norm()
        for module in (encoder.eval(), state.copy_loss("classes")):
            for parameter in module.parameters():
                parameter.zero_()


@pytest.mark.parametrize("measurement", ["validation", "callback", "timing", "overfitting_check"])
def test_measurement_changes_no_weight_statistic_or_random_number(
    train_small, tmp_path, monkeypatch, measurement
):
    monkeypatch.setattr(loop, "_MAX_PGD_LOSS_RATIO", torch.inf)
    torch.manual_seed(0)
    network = ViewNetwork()
    stage = {"views": ["attacked"], "random_start": True, "attack_steps": 2}
    baseline_overrides = {"stages.classes": stage, "validation.count": 0}
    overrides, options = {
        "validation": ({"validation.count": 2, "validation.epsilon": 0.01}, {}),
        "callback": ({}, {"callbacks": [DisruptiveCallback()]}),
        "timing": ({"validation.count": 1}, {"steps": None, "minutes": 0.002}),
        "overfitting_check": ({"stages.classes.guard": 1}, {}),
    }[measurement]
    result = train_small(baseline_overrides | overrides, tmp_path / "measured", encoder=network, **options)
    train_small(baseline_overrides, tmp_path / "baseline", encoder=network, steps=result.steps)
    actual, expected = (
        safetensors.torch.load_file(tmp_path / name / "checkpoint.safetensors")
        for name in ("measured", "baseline")
    )
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert expected["learner.encoder.network.layers.1.num_batches_tracked"] >= result.steps


def test_trackers_get_same_rows_as_log(train_small, tmp_path):
    tracker = MemoryTracker()
    train_small(output=tmp_path, log_with=[tracker, "tensorboard"], callbacks=[DisruptiveCallback()])
    expected = [(row["step"], row["norm"]) for row in read_log(tmp_path)]
    assert [(step, row["norm"]) for step, row in tracker.rows.items()] == expected
    assert (len(expected), tracker.config["recipe.network.size"], tracker.is_finished) == (4, 16, True)
    for directory_name in ("tensorboard", "trackers/handful"):
        events = EventAccumulator(str(tmp_path / directory_name)).Reload().Scalars("norm")
        assert [(event.step, event.value) for event in events] == expected


def test_tracker_is_finished_after_error(train_small):
    with pytest.raises(HandfulError, match="scalar"):
        train_small(losses=[VectorLoss], log_with=(tracker := MemoryTracker()))
    assert tracker.is_finished


def test_uninstalled_tracker_exits_before_writing(cli, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tracking, "get_available_trackers", list)
    result = cli(
        "train", "protonet", "--data", data_directory, "-o", tmp_path / "run", "--log-with", "tensorboard"
    )
    assert (result.status, (tmp_path / "run").exists()) == (2, False)
    assert "--log-with names 'tensorboard', which is not installed" in result.stderr


def test_caller_accelerator_is_independent_of_training(train_small):
    expected = train_small(log_with=MemoryTracker()).encoder
    assert not PartialState._shared_state
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
        assert_equal_weights(train_small(log_with=MemoryTracker()).encoder, expected)
        assert (accelerator.mixed_precision, accelerator.device.type) == ("bf16", "cpu")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
