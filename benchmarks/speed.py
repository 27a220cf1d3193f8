"""Throughput from files to labels, beside the same encoder in plain PyTorch and in ONNX Runtime.

Usage: python benchmarks/speed.py PRACTICE
"""

import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from timeit import timeit

import numpy as np
import peers
from command_inputs import generate_sensor_noise, write_large_images
from practice import build_targets, read_task
from tables import print_header, print_machine, print_row

from handful import Classifier
from handful._utils.hardware import select_device
from handful._utils.parallel import count_usable_cores

ROUND_COUNT, CLASS_COUNT, LARGE_IMAGE_COUNT = 5, 6, 12
GPU_SMALL_REPEATS, GPU_LARGE_REPEATS = 100, 20  # Enough files to amortise the start of loader processes.
Pipeline = Callable[[list[Path]], np.ndarray]


def build_peer_embedders(temporary_directory: Path) -> dict[str, Pipeline]:
    if select_device().type == "cuda":
        embed = partial(peers.embed_on_gpu, peers.load_dinov2().cuda(), worker_count=count_usable_cores())
        return {"PyTorch, bfloat16, a loader process a core": embed}
    networks = {"PyTorch, float32": peers.load_dinov2(), **peers.build_onnx_networks(temporary_directory)}
    return {name: partial(peers.embed_images, network) for name, network in networks.items()}


def fit_peer_pipeline(embed: Pipeline, support_paths: list[Path], labels: np.ndarray) -> Pipeline:
    regression = peers.fit_regression(embed(support_paths), labels)
    return lambda image_paths: regression.predict(embed(image_paths))


def compare_throughput(title: str, pipelines: dict[str, Pipeline], image_paths: list[Path]) -> None:
    """Interleave the pipelines, so that a drift in the machine's speed affects them equally."""
    rounds = [
        {
            name: timeit(partial(predict, image_paths), "gc.enable()", number=1)
            for name, predict in pipelines.items()
        }
        for _ in range(ROUND_COUNT)
    ]
    print_header([title, "Images a second", "handful is faster by"])
    for name in pipelines:
        throughput = statistics.median(len(image_paths) / seconds[name] for seconds in rounds)
        speedup = statistics.median(seconds[name] / seconds["handful"] for seconds in rounds)
        print_row(name, f"{throughput:.1f}", f"{speedup:.2f}x")


def main(practice_directory: Path, temporary_directory: Path) -> None:
    task = read_task(practice_directory / "grocery")
    episode = next(task.sample_episodes(5, 1))
    support_paths = task.select_paths(episode.support[:CLASS_COUNT])
    query_paths = task.select_paths(episode.queries[:CLASS_COUNT])
    labels = build_targets(episode.support[:CLASS_COUNT])

    model = Classifier(progress=False).fit(support_paths, labels)
    embedders = build_peer_embedders(temporary_directory)
    pipelines = {name: fit_peer_pipeline(embed, support_paths, labels) for name, embed in embedders.items()}
    pipelines["handful"] = model.predict
    print_machine()
    print(f"handful runs in {model.model_.get_engine().precision}.")
    is_gpu = select_device().type == "cuda"
    compare_throughput("Images of 256 pixels", pipelines, query_paths * (GPU_SMALL_REPEATS if is_gpu else 1))

    large_directory = temporary_directory / "large"
    write_large_images(query_paths[:LARGE_IMAGE_COUNT], large_directory, generate_sensor_noise())
    large_paths = sorted(large_directory.iterdir()) * (GPU_LARGE_REPEATS if is_gpu else 1)
    compare_throughput("Images of 12 megapixels", pipelines, large_paths)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), Path(directory))
