"""Training images a second, beside EasyFSL's episodic loop on the same network.

Usage: python benchmarks/training_speed.py CIFAR_CLASS_DIRECTORIES
"""

import itertools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from easyfsl.methods import PrototypicalNetworks
from easyfsl_files import ImageFileDataset, create_episode_loader
from tables import print_header, print_machine, print_row
from torchvision import transforms

from handful._utils.hardware import select_device
from handful.datasets.opening import open_dataset
from handful.encoders.factory import create_encoder
from handful.training.loop import Trainer
from handful.training.recipe_files import load_recipe

ROUND_COUNT, STEP_COUNT = 15, 3
BATCH_SIZE = 5 * (5 + 15)


def create_easyfsl_step(root: Path) -> Callable[[], object]:
    encoder = create_encoder("resnet12-narrow", 32, [], attention=True)[0]
    data = ImageFileDataset(root, encoder.spec, "train")
    data.transform.transforms[:1] = [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip()]
    episodes = iter(create_episode_loader(data, (ROUND_COUNT + 1) * STEP_COUNT))
    device = select_device()
    method = PrototypicalNetworks(encoder.network).to(device).train()
    optimizer = torch.optim.AdamW(method.parameters())

    def run_step() -> float:
        support, labels, queries, targets = (part.to(device) for part in next(episodes)[:4])
        optimizer.zero_grad()
        method.process_support_set(support, labels)
        loss = torch.nn.functional.cross_entropy(method(queries), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def create_handful_step(root: Path, compiled: bool) -> Callable[[], object]:
    recipe = load_recipe("protonet", {"network.attention": True})
    dataset = open_dataset("cifar-fs", root, "train")
    trainer = Trainer(recipe, dataset)
    if compiled:
        trainer.learner.compile_methods()
    stage, step_indices = replace(recipe.stages["episodes"], queries=15), itertools.count()
    return lambda: trainer.run_step(stage, next(step_indices), 1e-3, 0)


def time_steps(run_step: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    for _ in range(STEP_COUNT):
        run_step()
    return time.perf_counter() - start_time


def main(root: Path) -> None:
    steps = {
        "EasyFSL": create_easyfsl_step(root),
        "handful, eager": create_handful_step(root, compiled=False),
        "handful, compiled": create_handful_step(root, compiled=True),
    }
    first_round, *rounds = [
        {name: time_steps(step) for name, step in steps.items()} for _ in range(ROUND_COUNT + 1)
    ]
    print_machine()
    print_header(["Loop", "Images a second", "Against EasyFSL", f"First {STEP_COUNT} steps, s"])
    for name in steps:
        speed = statistics.median(STEP_COUNT * BATCH_SIZE / times[name] for times in rounds)
        ratio = statistics.median(times["EasyFSL"] / times[name] for times in rounds)
        print_row(name, f"{speed:.0f}", f"{ratio:.2f}x", f"{first_round[name]:.0f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
