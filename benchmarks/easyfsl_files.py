"""From image files to the accuracy of 600 5-way 5-shot episodes, beside EasyFSL.

Usage: python benchmarks/easyfsl_files.py CIFAR_DIRECTORY [--encoder E] [--size S] [--peer-episodes N]
"""

import argparse
import os
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from easyfsl.datasets import FeaturesDataset, FewShotDataset
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate, predict_embeddings
from PIL import Image
from tables import print_header, print_machine, print_row
from torch.utils.data import DataLoader, Sampler
from torchvision import transforms

from handful import defaults
from handful.datasets.benchmarks import BENCHMARKS
from handful.datasets.opening import open_dataset
from handful.encoders.encoder import Encoder
from handful.encoders.files import load_encoder
from handful.evaluation.evaluator import Evaluator
from handful.schema import EncoderSpec

EPISODE_COUNT = 600
# EasyFSL 1.5 passes `data_source`, which PyTorch's Sampler no longer takes.
Sampler.__init__ = lambda self, data_source=None: None


class ImageFileDataset(FewShotDataset):
    def __init__(self, root: Path, spec: EncoderSpec, split: str = "test") -> None:
        classes = BENCHMARKS["cifar-fs"].list_classes(split)
        self.samples = [
            (path, label) for label, name in enumerate(classes) for path in sorted(root.glob(f"*/{name}/*"))
        ]
        resize = transforms.Resize(spec.size, transforms.InterpolationMode.BICUBIC)
        self.transform = transforms.Compose(
            [resize, transforms.ToTensor(), transforms.Normalize(spec.mean, spec.std)]
        )

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.samples[index]
        return self.transform(Image.open(path).convert("RGB")), label

    def __len__(self) -> int:
        return len(self.samples)

    def get_labels(self) -> list[int]:
        return [label for _, label in self.samples]


def create_episode_loader(dataset: FewShotDataset, episode_count: int) -> DataLoader:
    sampler = TaskSampler(dataset, n_way=5, n_shot=5, n_query=15, n_tasks=episode_count)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)


def compute_easyfsl_accuracy(
    encoder: Encoder, root: Path, episode_count: int, embed_first: bool = False
) -> float:
    random.seed(0)
    dataset, network = ImageFileDataset(root, encoder.spec), encoder.network  # The plain timm model.
    if embed_first:
        dataset = FeaturesDataset.from_dataframe(predict_embeddings(DataLoader(dataset, 100), network))
    loader = create_episode_loader(dataset, episode_count)
    return 100 * evaluate(
        PrototypicalNetworks(None if embed_first else network), loader, "cpu", use_tqdm=False
    )


def compute_handful_accuracy(encoder: Encoder, root: Path, episode_count: int) -> float:
    evaluator = Evaluator(encoder, open_dataset("cifar-fs", root), 5, 5, 15, episode_count)
    return evaluator.run("prototype").accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--encoder", default=defaults.ENCODER)
    parser.add_argument("--size", type=int)
    parser.add_argument("--peer-episodes", type=int, default=EPISODE_COUNT, help="Fewer, for a slow encoder.")
    parser.add_argument("--cache", help="An empty directory that keeps handful's cache afterwards.")
    arguments = parser.parse_args()
    os.environ["HANDFUL_CACHE"] = arguments.cache or os.environ["HANDFUL_CACHE"]
    encoder = load_encoder(arguments.encoder, size=arguments.size)
    cases = [
        ("handful, first run", compute_handful_accuracy, EPISODE_COUNT),
        ("handful, second run", compute_handful_accuracy, EPISODE_COUNT),
        ("EasyFSL, episodes of images", compute_easyfsl_accuracy, arguments.peer_episodes),
    ]
    if arguments.peer_episodes == EPISODE_COUNT:
        cases.append(
            ("EasyFSL, embedding first", partial(compute_easyfsl_accuracy, embed_first=True), EPISODE_COUNT)
        )
    print_machine()
    title = f"{encoder.spec.name} at {encoder.spec.size} pixels"
    print_header([title, "Episodes", "Accuracy", "Seconds", "Time an episode, against the first row"])
    episode_durations = []
    for name, compute_accuracy, episode_count in cases:
        start = time.perf_counter()
        accuracy = compute_accuracy(encoder, arguments.root, episode_count)
        episode_durations.append((time.perf_counter() - start) / episode_count)
        print_row(
            name,
            episode_count,
            f"{accuracy:.2f}",
            f"{episode_durations[-1] * episode_count:.1f}",
            f"{episode_durations[-1] / episode_durations[0]:.2f}x",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["HANDFUL_CACHE"]:
        main()
