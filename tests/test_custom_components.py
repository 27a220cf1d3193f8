"""A user's own network and head, as instances and through the registries."""

import copy
import json
import pickle
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import pytest
import safetensors.torch
import torch
from image_generation import COLORS, list_files_and_labels, write_image_dataset
from PIL import Image
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from torch import nn

import handful
from handful import (
    Classifier,
    Encoder,
    Evaluator,
    HandfulError,
    Head,
    Perturbation,
    load,
    load_encoder,
    make_head,
    open_dataset,
    plugins,
    register_backbone,
    register_head,
    save_encoder,
)
from handful.encoders.backbones import CUSTOM_BACKBONES
from handful.heads.prototype import PrototypeHead
from handful.heads.registry import HEADS

SIZE = 16


class SmallNetwork(nn.Module):
    """It has batch norm, dropout, a `view` and a float32 constant, which a wrapper must not break."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.5), nn.AdaptiveAvgPool2d(2)
        )
        self.gain = gain

    def forward(self, images):
        maps = self.layers(images)
        return torch.tanh(self.gain * maps.view(maps.size(0), -1)) @ torch.eye(32, device=images.device)


class DistanceHead(Head):
    def __init__(self, p=1):
        self.p = p

    def fit(self, support):
        return {"means": support.means}

    def score(self, state, queries):
        return -torch.cdist(queries, state["means"], p=self.p)


@pytest.fixture(autouse=True)
def restore_registries(monkeypatch):
    monkeypatch.setattr(DistanceHead, "name", DistanceHead.name)
    originals = [(registry, dict(registry)) for registry in (HEADS, CUSTOM_BACKBONES)]
    yield
    for registry, entries in originals:
        registry.clear()
        registry.update(entries)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return SmallNetwork()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = write_image_dataset(tmp_path_factory.mktemp("dataset"), dict.fromkeys(COLORS, 6))
    return open_dataset(directory, split="all", photo_size=SIZE)


def create_evaluator(encoder, dataset, **options):
    return Evaluator(encoder, dataset, way=3, shot=2, queries=3, episodes=4, **options)


def describe_state(network):
    return (
        [module.training for module in network.modules()],
        [(parameter.requires_grad, parameter.grad, parameter.stride()) for parameter in network.parameters()],
        {name: (tensor.dtype, tensor.tolist()) for name, tensor in network.state_dict().items()},
    )


def test_public_names_load_lazily():
    code = "import sys, handful; assert 'Evaluator' in dir(handful); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(handful, name) for name in handful.__all__)


def test_wrapped_module_gets_resized_and_normalized_pixels(network):
    images, network = torch.rand(2, 3, SIZE, SIZE), network.eval()
    assert torch.equal(Encoder.from_module(network, size=SIZE)(images), network(images))
    encoder = Encoder.from_module(network, size=SIZE, mean=[0.5] * 3, std=[0.25] * 3)
    assert torch.allclose(encoder(images), network((images - 0.5) / 0.25))
    assert encoder(torch.rand(2, 3, 40, 23)).shape == (2, 32)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_no_call_changes_the_callers_module_or_head(
    network, dataset, train_directory, precision, monkeypatch
):
    monkeypatch.setenv("HANDFUL_PRECISION", precision)
    network.layers[2].eval()
    head, expected_state, random_state = DistanceHead(), describe_state(network), torch.get_rng_state()
    encoder = Encoder.from_module(network, size=SIZE)
    assert create_evaluator(encoder, dataset).run(head, Perturbation("pgd", 0.01, 2)).clean_accuracy > 90
    model = Classifier(encoder=encoder, head=head).fit(train_directory)
    assert model.encoder is encoder
    assert model.head is head
    assert describe_state(network) == expected_state
    assert vars(head) == {"p": 1}
    assert torch.equal(torch.get_rng_state(), random_state)


def test_fitted_model_ignores_later_changes_to_its_components(network, train_directory, test_directory):
    head = DistanceHead()
    model = Classifier(encoder=network, size=SIZE, head=head).fit(train_directory)
    expected = model.predict_proba(test_directory)
    nn.init.normal_(network.layers[0].weight)
    network.gain, head.p = 5, 2
    assert np.array_equal(model.predict_proba(test_directory), expected)


@pytest.mark.parametrize(
    "create_network",
    [
        nn.Flatten,
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1)),
        lambda: SmallNetwork().double(),
    ],
    ids=["no_parameters", "map_output", "float64"],
)
def test_unusual_modules_classify(create_network, train_directory, test_directory):
    torch.manual_seed(0)
    assert Classifier(encoder=create_network(), size=SIZE).fit(train_directory).score(test_directory) == 1


def test_network_that_keeps_an_activation_is_accepted(network, train_directory, test_directory):
    network.last_output = network(torch.rand(2, 3, SIZE, SIZE))
    assert Classifier(encoder=network, size=SIZE).fit(train_directory).score(test_directory) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"encoder": nn.Flatten()}, "needs `size`"),
        ({"encoder": SmallNetwork, "size": SIZE}, "nn.Module instance"),
        ({"encoder": nn.Linear(5, 5), "size": SIZE}, r"must map images \[N, 3, 16, 16\]"),
        ({"encoder": nn.Flatten(0), "size": SIZE}, "2 images gave the shape"),
        ({"encoder": nn.LazyConv2d(4, 3), "size": SIZE}, "lazy layers"),
        ({"encoder": nn.Flatten(), "size": 0}, "size"),
        ({"head": DistanceHead}, "instance of handful.Head"),
        ({"head": "distance"}, "There is no head 'distance'"),
    ],
)
def test_unusable_component_is_named(arguments, message, train_directory):
    with pytest.raises(HandfulError, match=message):
        Classifier(**arguments).fit(train_directory)


def test_head_with_transposed_scores_is_refused(network, dataset, train_directory):
    class TransposedHead(DistanceHead):
        def score(self, state, queries):
            return super().score(state, queries).mT

    with pytest.raises(HandfulError, match=r"'TransposedHead' must score \[episodes, queries, classes\]"):
        create_evaluator(network, dataset).run(TransposedHead())
    with pytest.raises(HandfulError, match="must score"):
        Classifier(encoder=network, size=SIZE, head=TransposedHead()).fit(train_directory)


def test_attack_on_a_detaching_head_is_refused(network, dataset):
    class DetachingHead(DistanceHead):
        def score(self, state, queries):
            return super().score(state, queries.detach())

    with pytest.raises(HandfulError, match="needs gradients"):
        create_evaluator(network, dataset).run(DetachingHead(), Perturbation("fgsm", 0.01))


def test_instance_and_name_give_equal_results(network, dataset):
    evaluator = create_evaluator(network, dataset)
    by_instance, by_name = evaluator.run(DistanceHead(p=2)), evaluator.run("prototype")
    assert by_instance.by_episode == by_name.by_episode
    settings = json.loads(json.dumps(by_instance.as_dict()))
    assert (settings["encoder"], settings["head"], settings["head_settings"]) == (
        "SmallNetwork",
        "DistanceHead",
        {"p": 2},
    )


def test_embeddings_follow_a_change_of_code(network, dataset, monkeypatch):
    register_backbone(SmallNetwork)
    assert create_evaluator(network, dataset).run("prototype").accuracy > 90
    monkeypatch.setattr(SmallNetwork, "forward", lambda self, images: images.new_ones(len(images), 32))
    assert create_evaluator(network, dataset).run("prototype").accuracy == pytest.approx(100 / 3)


def test_saved_model_opens_once_its_components_are_registered(
    network, train_directory, test_directory, tmp_path
):
    model = Classifier(encoder=network, size=SIZE, head=DistanceHead(p=3)).fit(train_directory)
    model.save(path := tmp_path / "model.safetensors")
    with safetensors.safe_open(path, "pt") as file:
        assert __name__ not in file.metadata()["handful"]
    with pytest.raises(HandfulError, match="There is no backbone 'SmallNetwork'"):
        load(path)
    register_backbone("small")(SmallNetwork)
    with pytest.raises(HandfulError, match="There is no head 'DistanceHead'"):
        load(path)
    register_head(name="distance")(DistanceHead)
    assert np.array_equal(load(path).predict_proba(test_directory), model.predict_proba(test_directory))
    assert load(path).remove("red").score(*list_files_and_labels(test_directory)) == pytest.approx(2 / 3)


@pytest.mark.parametrize(
    ("create_network", "message"),
    [
        (lambda: SmallNetwork(gain=2), "computes other embeddings"),
        (nn.Flatten, "weights do not fit"),
        (int, "torch.nn.Module"),
    ],
)
def test_other_code_under_the_saved_name_is_refused(network, create_network, message, tmp_path):
    save_encoder(Encoder.from_module(network, size=SIZE), path := tmp_path / "encoder.safetensors")
    register_backbone("SmallNetwork")(create_network)
    with pytest.raises(HandfulError, match=message):
        load_encoder(path)


def test_saved_name_never_resolves_to_a_timm_model(network, tmp_path):
    save_encoder(
        Encoder.from_module(network, size=SIZE, name="resnet18"), path := tmp_path / "encoder.safetensors"
    )
    with pytest.raises(HandfulError, match="There is no backbone 'resnet18'"):
        load_encoder(path)


def test_network_from_a_registered_function_carries_that_name(tmp_path):
    @register_backbone("patches")
    def create_network(channels=4):
        return nn.Sequential(nn.Conv2d(3, channels, 4, stride=4))

    network, images = create_network(), torch.rand(2, 3, SIZE, SIZE)
    save_encoder(Encoder.from_module(network, size=SIZE), tmp_path / "encoder.safetensors")
    safetensors.torch.save_file(network.state_dict(), tmp_path / "weights.safetensors")
    for encoder in (
        load_encoder(tmp_path / "encoder.safetensors"),
        load_encoder("patches", tmp_path / "weights.safetensors", SIZE),
    ):
        assert encoder.spec.name == "patches"
        assert torch.equal(encoder(images), network(images).flatten(1))


def test_subclass_of_a_built_in_head_is_not_saved_as_its_parent(network, train_directory, tmp_path):
    class NegatedHead(PrototypeHead):
        def score(self, state, queries):
            return -super().score(state, queries)

    assert NegatedHead.name == "NegatedHead"
    NegatedHead.name = "prototype"
    model = Classifier(encoder=network, size=SIZE, head=NegatedHead()).fit(train_directory)
    with pytest.raises(HandfulError, match="belongs to another head"):
        model.save(tmp_path / "model.safetensors")
    with pytest.raises(HandfulError, match="is built in"):
        register_head(NegatedHead)
    assert not list(tmp_path.iterdir())


def test_head_is_saved_only_if_its_settings_rebuild_it(network, train_directory, test_directory, tmp_path):
    class RenamingHead(DistanceHead):
        def __init__(self, order=1):
            self.p = order

    @register_head
    @dataclass
    class WeightedHead(DistanceHead):
        p: int = 1
        weights: tuple = (1, 2)

    register_backbone(SmallNetwork)
    path = tmp_path / "model.safetensors"
    with pytest.raises(HandfulError, match="'RenamingHead' cannot be saved"):
        Classifier(encoder=network, size=SIZE, head=RenamingHead(order=2)).fit(train_directory).save(path)
    model = Classifier(encoder=network, size=SIZE, head=WeightedHead(2)).fit(train_directory)
    model.save(path)
    assert np.array_equal(load(path).predict_proba(test_directory), model.predict_proba(test_directory))


def test_unregistered_components_survive_clone_and_pickle(network, train_directory, test_directory):
    model = Classifier(encoder=Encoder.from_module(network, size=SIZE), head=DistanceHead()).fit(
        train_directory
    )
    content = pickle.dumps(model)
    assert str(train_directory).encode() not in content
    for duplicate in (pickle.loads(content), copy.deepcopy(model), clone(model).fit(train_directory)):
        assert np.array_equal(duplicate.predict_proba(test_directory), model.predict_proba(test_directory))
    assert cross_val_score(clone(model), *list_files_and_labels(train_directory), cv=2).min() == 1


def test_repeated_shots_count_once_under_a_users_network(network):
    generator, images, labels = np.random.default_rng(0), [], []
    for label in "abc":
        for _ in range(5):
            scene = generator.uniform(30, 225, (SIZE, SIZE, 3))
            images += [
                (scene + generator.normal(0, 6, scene.shape)).clip(0, 255).astype(np.uint8) for _ in range(3)
            ]
            labels += [label] * 3
    summary = Classifier(encoder=network, size=SIZE).fit(images, labels).summary_
    assert summary.object_counts == dict.fromkeys("abc", 5)


def test_transform_returns_the_encoders_embeddings(network, train_directory):
    model = Classifier(encoder=network, size=SIZE).fit(train_directory)
    pixels = np.random.default_rng(0).integers(256, size=(5, SIZE, SIZE, 3), dtype=np.uint8)
    with torch.no_grad():
        expected = network.eval()(torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 255)
    assert np.allclose(model.transform(map(Image.fromarray, pixels)), expected, atol=1e-5)
    assert model.transform([]).shape == (0, 32)
    with pytest.raises(handful.UnreadableImageError):
        model.transform([b"not an image"])


PLUGIN_SOURCE = """
import handful
from handful.heads.prototype import PrototypeHead

@handful.register_head("from-plugin")
class PluginHead(PrototypeHead):
    pass
"""


def test_plugin_file_registers_its_components(tmp_path):
    (path := tmp_path / "components.py").write_text(PLUGIN_SOURCE)
    handful.load_plugin(path)
    assert type(make_head("from-plugin")).__name__ == "PluginHead"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "existing .py file"),
        ("\n1 / 0", "line 2, raised ZeroDivisionError"),
        ("def", "raised SyntaxError"),
    ],
)
def test_failing_plugin_is_named(source, message, tmp_path):
    path = tmp_path / "components.py"
    if source:
        path.write_text(source)
    with pytest.raises(HandfulError, match=message):
        handful.load_plugin(path)


def test_entry_point_is_loaded_when_a_name_is_missing(tmp_path, monkeypatch):
    (tmp_path / "installed_components.py").write_text(PLUGIN_SOURCE)
    (distribution := tmp_path / "components-1.0.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: components\nVersion: 1.0\n")
    (distribution / "entry_points.txt").write_text("[handful.plugins]\ncomponents = installed_components\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert metadata.entry_points(group="handful.plugins")
    plugins.load_entry_points.cache_clear()
    make_head("prototype")
    assert "installed_components" not in sys.modules
    assert make_head("from-plugin").name == "from-plugin"
