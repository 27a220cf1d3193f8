"""The InferenceEngine protocol, and the worker threads that call an engine."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from handful import Classifier, Evaluator, Perturbation, evaluate_classifier, load, load_encoder, open_dataset
from handful._utils import parallel
from handful.inference import engine as engine_module
from handful.inference.engine import create_engine, map_batches
from handful.inference.torch_engine import TorchEngine


class MinimalEngine:
    """The members of the protocol and no others. It neither pads batches nor optimises the network."""

    __slots__ = ("batch_size", "device", "encoder", "precision")

    def __init__(self, encoder, precision=None):
        self.encoder, self.device = encoder, torch.device("cpu")
        self.precision, self.batch_size = "float32", 7

    def run(self, function, images):
        if images.dtype == torch.uint8:
            images = images.permute(0, 3, 1, 2) / 255
        with torch.no_grad():
            return function(self.encoder, images)

    def get_fallback_engine(self):
        return self


@pytest.fixture
def use_minimal_engine(monkeypatch):
    """Return a function that replaces the engine in `create_engine`, and forbids every other construction."""
    monkeypatch.setenv("HANDFUL_PRECISION", "float32")
    monkeypatch.setenv("HANDFUL_DEVICE", "cpu")

    def replace_engine():
        monkeypatch.setattr(engine_module, "TorchEngine", MinimalEngine)
        monkeypatch.setattr(TorchEngine, "__init__", lambda *_: pytest.fail("create_engine was bypassed."))

    return replace_engine


def test_evaluator_runs_on_minimal_engine(encoder_config, train_directory, use_minimal_engine):
    encoder = load_encoder(*encoder_config.values())
    dataset = open_dataset(train_directory, split="all", photo_size=32)

    def compute_results():
        evaluator = Evaluator(encoder, dataset, 3, 2, 3, 2)
        perturbations = (None, Perturbation("noise", 0.5), Perturbation("fgsm", 0.1))
        results = [evaluator.run("prototype", perturbation) for perturbation in perturbations]
        return [*results, evaluate_classifier(evaluator, "hellinger", perturbations[1])]

    expected_results = compute_results()
    use_minimal_engine()
    for actual, expected in zip(compute_results(), expected_results, strict=True):
        assert (actual.by_episode, actual.settings) == (expected.by_episode, expected.settings)
        assert actual.displacement == pytest.approx(expected.displacement, rel=1e-2)


def test_classifier_runs_on_minimal_engine(
    encoder_config, train_directory, test_directory, tmp_path, use_minimal_engine
):
    def compute_outputs():
        Classifier(**encoder_config).fit(train_directory).save(tmp_path / "model.safetensors")
        model = load(tmp_path / "model.safetensors")
        probabilities, embeddings = model.predict_proba(test_directory), model.transform(test_directory)
        model.add(test_directory)
        return np.log(probabilities), embeddings, np.log(model.predict_proba(train_directory))

    expected_outputs = compute_outputs()
    use_minimal_engine()
    for actual, expected in zip(compute_outputs(), expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-2, atol=1e-4)


def test_map_batches_keeps_order_and_restores_thread_count(encoder_config, monkeypatch, request):
    engine, initial_thread_count = (
        create_engine(load_encoder(*encoder_config.values())),
        torch.get_num_threads(),
    )
    request.addfinalizer(lambda: torch.set_num_threads(initial_thread_count))
    monkeypatch.setattr(parallel, "count_usable_cores", lambda: 2)
    torch.set_num_threads(4)

    def add_thread_count(batch):
        return [(item, torch.get_num_threads()) for item in batch]

    assert list(map_batches(engine, add_thread_count, range(250), "")) == [(item, 2) for item in range(250)]
    assert torch.get_num_threads() == 4
    # A thread keeps its own count. Only a new one reads the process-wide default, which the workers changed.
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(torch.get_num_threads).result() == 4
