"""The cost of a FLAT step beside a supervised one.

Usage: python benchmarks/flat_speed.py CIFAR
"""

import statistics
import sys
import time
from pathlib import Path

from tables import print_header, print_machine, print_row

from handful.datasets.opening import open_dataset
from handful.training.loop import Trainer
from handful.training.recipe_files import load_recipe

ROUND_COUNT, STEP_COUNT = 7, 5


def time_step(trainer: Trainer) -> float:
    start_time = time.perf_counter()
    for step in range(STEP_COUNT):
        trainer.run_step(trainer.recipe.stages["classes"], step, 1e-3, 0)
    return (time.perf_counter() - start_time) / STEP_COUNT


def main(root: Path) -> None:
    dataset = open_dataset("cifar-fs", root, "train")
    trainers = [Trainer(load_recipe(name), dataset) for name in ("supervised", "flat")]
    print_machine()
    print_header(["Mode", "Supervised, ms", "FLAT, ms", "Ratio"])
    for mode in ("eager", "compiled"):
        rounds = [[time_step(trainer) for trainer in trainers] for _ in range(ROUND_COUNT + 1)][1:]
        times = [f"{1000 * statistics.median(column):.0f}" for column in zip(*rounds, strict=True)]
        print_row(mode, *times, f"{statistics.median(flat / baseline for baseline, flat in rounds):.2f}x")
        for trainer in trainers:
            trainer.learner.compile_methods()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
