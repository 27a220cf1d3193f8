import json
import logging
import os
import random
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from image_generation import list_files_and_labels, write_image_dataset
from PIL import Image
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode

from handful import Classifier, HandfulError, HandfulWarning, load
from handful._utils import tensor_file
from handful.datasets.opening import open_dataset
from handful.encoders.files import load_encoder
from handful.evaluation.evaluator import Evaluator
from handful.heads.registry import make_head
from handful.training import checkpoint, loop, sampling
from handful.training.augmentation import Batch
from handful.training.compilation import MethodCompiler
from handful.training.finetuning import finetune
from handful.training.learner import Learner
from handful.training.loop import Trainer
from handful.training.optimizer import create_optimizer
from handful.training.recipe import Finetuning, Optimiser, Stage
from handful.training.recipe_files import list_recipe_names, load_recipe
from handful.training.views import compute_pgd_loss_ratio

SMALL_OVERRIDES = ["network.size=16", "validation.episodes=20", "validation.count=2"]
FROM_SCRATCH_RECIPES = [
    name for name in list_recipe_names() if load_recipe(name).train_split == "train" and name != "robust-fit"
]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_image_dataset(tmp_path_factory.mktemp("many"), {f"c{n}": 16 for n in range(28)}, size=16)


def train_small(name, data_directory, output, *overrides, **budget):
    splits = (open_dataset(data_directory, split=split, photo_size=16) for split in ("train", "val"))
    return loop.train(
        load_recipe(name, [*SMALL_OVERRIDES, "network.backbone=conv4", *overrides]), *splits, output, **budget
    )


def read_tensors(run_directory, name="checkpoint"):
    return safetensors.torch.load_file(run_directory / f"{name}.safetensors")


def read_log(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", FROM_SCRATCH_RECIPES)
def test_recipe_trains_encoder_for_evaluate_and_fit(
    cli, data_directory, train_directory, test_directory, tmp_path, name
):
    options = [part for override in SMALL_OVERRIDES for part in ("--set", override)]
    train_result = cli("train", name, "--data", data_directory, "-o", tmp_path, "--steps", 4, *options)
    assert (train_result.status, train_result.stderr) == (0, "")
    assert set(load_recipe(name).stages[read_log(tmp_path)[-1]["stage"]].losses) < set(read_log(tmp_path)[-1])
    assert list((tmp_path / "tensorboard").iterdir())

    encoder, gaussian = tmp_path / "encoder.safetensors", load_recipe(name).network.gaussian
    evaluate = ["evaluate", encoder, "--data", data_directory, "--episodes", 3, "--queries", 2, "--json"]
    for head in ("hellinger", "tim"):
        result = json.loads(cli(*evaluate, "--head", head, "--attack", "fgsm").stdout)
        assert result["learnt_variances"] == (gaussian and head == "hellinger")
        assert result["clean_accuracy"] > 50
    assert "was trained on" in cli(*evaluate, "--split", "train").stderr

    for head in ("prototype", "hellinger"):
        Classifier(encoder, head).fit(train_directory).save(tmp_path / "model")
        assert load(tmp_path / "model").score(*list_files_and_labels(test_directory)) == 1
    assert load(tmp_path / "model").remove("red").model_.head.requires_variance == gaussian


@pytest.mark.parametrize("name", ["supervised", "protonet", "hela-vfa"])
def test_training_improves_accuracy_on_unseen_classes(tmp_path, name):
    digits, generator = load_digits(), np.random.default_rng(0)
    for index, (image, digit) in enumerate(zip(digits.images[:600], digits.target, strict=False)):
        (class_directory := tmp_path / "data" / ("train" if digit < 7 else "val") / str(digit)).mkdir(
            parents=True, exist_ok=True
        )
        tinted = generator.uniform(0, 150, 3) + 6 * image[..., None]  # A colour to learn to ignore.
        Image.fromarray(tinted.astype(np.uint8)).save(class_directory / f"{index}.png")
    before, after = (
        train_small(
            name, tmp_path / "data", tmp_path / str(steps), "validation.episodes=100", steps=steps
        ).best
        for steps in (1, 60)
    )
    assert after["val_accuracy"] > before["val_accuracy"] + 15


def test_resumed_run_has_same_weights_and_log(data_directory, tmp_path, monkeypatch):
    train_small("anrot", data_directory, tmp_path / "uninterrupted", steps=12)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    run_step = Trainer.run_step
    for interrupt_at in (5, 11):

        def interrupt_step(self, stage, step, *arguments, interrupt_at=interrupt_at):
            if step == interrupt_at:
                raise KeyboardInterrupt
            return run_step(self, stage, step, *arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Trainer, "run_step", interrupt_step)
            train_small("anrot", data_directory, tmp_path / "resumed", steps=12)
    for _ in range(2):  # The second call has no steps left.
        assert train_small("anrot", data_directory, tmp_path / "resumed", steps=12).step == 12
    for name in ("checkpoint", "encoder"):
        torch.testing.assert_close(
            read_tensors(tmp_path / "resumed", name),
            read_tensors(tmp_path / "uninterrupted", name),
            atol=0,
            rtol=0,
        )
    expected_rows, actual_rows = (
        [row | {"seconds": 0} for row in read_log(tmp_path / run_directory)]
        for run_directory in ("uninterrupted", "resumed")
    )
    assert expected_rows == actual_rows
    events = EventAccumulator(str(tmp_path / "resumed" / "tensorboard")).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [
        (row["step"], row["loss"]) for row in expected_rows
    ]


def test_time_budget_run_equals_run_with_its_step_count(data_directory, tmp_path):
    timed = train_small("protonet", data_directory, tmp_path / "timed", minutes=0.005)
    assert train_small("protonet", data_directory, tmp_path / "timed", minutes=0.005).steps == timed.steps
    train_small("protonet", data_directory, tmp_path / "counted", steps=timed.steps)
    torch.testing.assert_close(
        read_tensors(tmp_path / "timed"), read_tensors(tmp_path / "counted"), atol=0, rtol=0
    )


@pytest.mark.parametrize(
    ("backbone", "expected_size"), [("resnet12-narrow", 16), ("conv4", 32), ("vit_tiny_patch16_224", 32)]
)
def test_resolution_scale_applies_only_to_variable_size_networks(data_directory, backbone, expected_size):
    recipe = load_recipe("anrot", [f"network.backbone={backbone}", "network.attention=false"])
    trainer = Trainer(recipe, open_dataset(data_directory, None, "train", photo_size=32))
    assert trainer.sampler.sample_batch(recipe.stages["small"], 0).images.shape[2:] == (
        expected_size,
        expected_size,
    )


def test_best_validation_weights_are_selected(data_directory, tmp_path, monkeypatch):
    scores, snapshots = iter([50.0, 70.0, 60.0]), []

    def compute_metrics(_, encoder):
        snapshots.append(next(encoder.parameters()).detach().clone())
        return {"val_score": next(scores)}

    monkeypatch.setattr(loop.Validator, "compute_metrics", compute_metrics)
    for _ in range(2):  # The second call has no steps left, and reads the encoder from its file.
        result = train_small("protonet", data_directory, tmp_path, "validation.count=3", steps=6)
        assert result.best["step"] == 4
        assert torch.equal(next(result.encoder.parameters()), snapshots[1])
    assert torch.equal(read_tensors(tmp_path, "encoder")["encoder.front.0.0.weight"], snapshots[1])


def test_existing_run_is_not_overwritten(data_directory, tmp_path):
    train_small("protonet", data_directory, tmp_path, steps=1)
    with pytest.raises(HandfulError, match=r"optimiser\.rate was 0\.002, now 0\.5"):
        train_small("protonet", data_directory, tmp_path, "optimiser.rate=0.5", steps=1)
    (tmp_path / "checkpoint.safetensors").unlink()
    with pytest.raises(HandfulError, match="another run's results"):
        train_small("protonet", data_directory, tmp_path, steps=1)


def test_non_finite_loss_stops_run_and_keeps_checkpoint(data_directory, tmp_path):
    with pytest.raises(HandfulError, match="not finite"):
        train_small(
            "protonet", data_directory, tmp_path, "optimiser.name=sgd", "optimiser.rate=1e30", steps=50
        )
    assert all(tensor.isfinite().all() for tensor in read_tensors(tmp_path).values())


def test_two_processes_share_weights_and_only_first_writes(data_directory, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    options = [
        part for override in (*SMALL_OVERRIDES, "network.backbone=conv4") for part in ("--set", override)
    ]
    command = ["train", "anrot", "--data", data_directory, "-o", tmp_path / "run", "--steps", "8", *options]
    script = Path(__file__).with_name("record_training.py")
    process = subprocess.run(
        [*launch, script, tmp_path, *command], capture_output=True, text=True, timeout=300
    )
    assert process.returncode == 0, process.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert len(first["labels"]) == 8
    assert not any(map(torch.equal, first["labels"], second["labels"]))
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert (first["write_count"] > 0, second["write_count"]) == (True, 0)
    assert process.stdout.count("Saved") == 1


def test_overfitting_check_switches_to_pgd_across_resume(data_directory, tmp_path, monkeypatch):
    attacks, interrupt_steps, loss_ratios, create_views = (
        [],
        [3],
        iter(torch.tensor([1.05, 2.0, 1.05])),
        loop.create_views,
    )

    def record_attack(learner, stage, *arguments):
        if len(attacks) in interrupt_steps:
            interrupt_steps.clear()
            raise KeyboardInterrupt
        attacks.append(stage.attack)
        return create_views(learner, stage, *arguments)

    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(loop, "create_views", record_attack)
    monkeypatch.setattr(loop, "compute_pgd_loss_ratio", lambda *_: next(loss_ratios))
    options = (
        "robust",
        data_directory,
        tmp_path,
        "stages.attacked.guard=2",
        "stages.attacked.batch=8",
        "validation.count=0",
        "network.joined=false",
    )
    with pytest.raises(KeyboardInterrupt):
        train_small(*options, steps=6)
    train_small(*options, steps=6)
    assert attacks == ["fgsm", "fgsm", "pgd", "pgd", "fgsm", "fgsm"]


@pytest.mark.parametrize("masks_gradient", [False, True])
def test_pgd_loss_ratio_detects_gradient_masking(masks_gradient):
    """The loss rises with the perturbation and, under `masks_gradient`, falls again where FGSM lands."""

    class Network(torch.nn.Module):
        def embed(self, images):
            return (images - 0.5) / 0.1

        def compute_losses(self, stage, batch, perturbation):
            return {
                "loss": 2 + (1 - 4 * (perturbation - 0.4).square() if masks_gradient else perturbation).mean()
            }

    stage = Stage({"classes": 1}, views=["attacked"], attack_steps=10)
    loss_ratio = compute_pgd_loss_ratio(
        Network(), stage, Batch(torch.full((2, 3, 8, 8), 0.5), None, None, None), 0.1
    )
    assert loss_ratio > 1.5 if masks_gradient else float(loss_ratio) == pytest.approx(1, abs=0.01)


def test_checkpoint_without_newer_recipe_key_resumes(data_directory, tmp_path):
    train_small("protonet", data_directory, tmp_path, steps=2)
    with tensor_file.open_tensor_file(path := tmp_path / "checkpoint.safetensors") as file:
        progress = file.header["progress"]
        del progress["pgd_lead"], progress["request"]["recipe"]["stages"]["episodes"]["guard"]
        progress["step"] = 1
        tensor_file.write_tensor_file(
            path, file.header, {name: file.get_group(name) for name in ("learner", "optimiser")}
        )
    assert train_small("protonet", data_directory, tmp_path, steps=2).step == 2


def test_fit_excludes_training_images_from_accuracy(data_directory, tmp_path):
    train_small("protonet", data_directory, tmp_path, steps=1)
    summary = Classifier(tmp_path / "encoder.safetensors").fit(data_directory).summary_
    assert (
        summary.tuned_example_count
        == len(open_dataset(data_directory, split="train", photo_size=16).labels)
        < 28 * 16
    )


def test_dataset_is_opened_before_process_group_exists(cli, data_directory, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(sampling, "load_splits", lambda *_: calls.append("data") or (None, None))
    monkeypatch.setattr(loop, "join_process_group", lambda: sys.exit(calls.append("process group")))
    cli("train", "protonet", "--data", data_directory, "-o", tmp_path)
    assert calls == ["data", "process group"]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_muon_multiplies_in_training_precision(precision):
    dtypes = set()

    class MatmulRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if "mm" in operator.__name__:
                dtypes.add(args[0].dtype)
            return operator(*args, **kwargs or {})

    layer = torch.nn.Linear(8, 8)
    layer(torch.ones(8)).sum().backward()
    with MatmulRecorder():
        create_optimizer(Optimiser(name="muon"), layer, [], precision).step()
    assert dtypes == {getattr(torch, precision)}


def raise_compiler_error(*_):
    raise RuntimeError("C++ compile error\nmain.cpp:1:10: fatal error: Python.h: No such file or directory")


def test_failed_compilation_continues_eagerly_with_one_warning(cli, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "can_compile", lambda _: True)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: raise_compiler_error)
    overrides = [*SMALL_OVERRIDES, "network.backbone=conv4", "validation.count=0", "compile=always"]
    options = [part for override in overrides for part in ("--set", override)]
    result = cli(
        "train", "protonet", "--data", data_directory, "-o", tmp_path / "fallback", "--steps", 2, *options
    )
    expected_note = (
        "torch.compile failed, so training continues eagerly: error: Python.h: No such file or directory\n"
    )
    assert (result.status, result.stderr) == (0, expected_note)
    train_small("protonet", data_directory, tmp_path / "eager", "validation.count=0", steps=2)
    torch.testing.assert_close(
        read_tensors(tmp_path / "fallback"), read_tensors(tmp_path / "eager"), atol=0, rtol=0
    )
    with tensor_file.open_tensor_file(tmp_path / "fallback" / "checkpoint.safetensors") as file:
        assert file.header["progress"]["compiled"] is False


class Square:
    def compute(self, values):
        return values * values


def test_failed_backward_compilation_continues_eagerly(monkeypatch):
    backend = aot_autograd(fw_compiler=lambda graph, _: graph, bw_compiler=raise_compiler_error)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    values = torch.tensor(3.0, requires_grad=True)
    with pytest.warns(HandfulWarning, match=r"Python\.h"):
        MethodCompiler().wrap_method(Square().compute)(values).backward()
    assert values.grad == 6


def test_compilation_keeps_caller_graphs_and_has_own_recompile_limit(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    callers_function = torch.compile(lambda values: values + 1)
    callers_function(torch.ones(1))
    Learner(load_recipe("protonet", ["network.backbone=conv4"]), ["a"], 16, "float32").compile_methods()
    with torch._dynamo.config.patch(recompile_limit=1):
        for size in (1, 2):
            MethodCompiler().wrap_method(Square().compute)(torch.ones(size))
    callers_function(torch.ones(1))
    assert len(graphs) == 3


def get_global_state():
    return {
        "torch": torch.get_rng_state().tolist(),
        "numpy": np.random.get_state()[1].tolist() + list(np.random.get_state()[2:]),
        "random": random.getstate(),
        "filters": list(warnings.filters),
        "environment": dict(os.environ),
        "log_level": logging.getLogger("timm").level,
        "precision": torch.backends.cudnn.conv.fp32_precision,
    }


def test_training_and_evaluation_use_ieee_float32_and_preserve_global_state(
    data_directory, encoder_config, tmp_path, monkeypatch
):
    precisions, forward = set(), Learner.forward

    def record_precision(*arguments):
        precisions.add(torch.backends.cudnn.conv.fp32_precision)
        return forward(*arguments)

    monkeypatch.setattr(Learner, "forward", record_precision)
    monkeypatch.setitem(sys.modules, "accelerate", None)  # Its state is process-wide.
    dataset, expected_state = open_dataset(data_directory, photo_size=16), get_global_state()
    train_small("anrot", data_directory, tmp_path, "validation.count=0", steps=2)
    load_encoder(*encoder_config.values())
    encoder = load_encoder(tmp_path / "encoder.safetensors")
    Evaluator(encoder, dataset, queries=1, episodes=1).run(make_head("prototype"))
    finetune(encoder, dataset, Finetuning(steps=1))
    assert get_global_state() == expected_state
    assert precisions == {"ieee"}
