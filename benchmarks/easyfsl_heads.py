"""Each head beside EasyFSL's on the same embeddings and episodes: labels, accuracy and speed.

Usage: python benchmarks/easyfsl_heads.py CIFAR_ROOT [--cache FILE]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from easyfsl import methods
from tables import print_header, print_machine, print_row
from torch import Tensor

from handful import defaults
from handful.datasets.dataset import Dataset
from handful.datasets.opening import open_dataset
from handful.encoders.files import load_encoder
from handful.evaluation.embeddings import encode_dataset
from handful.evaluation.episodes import Episodes, sample_episodes, score_episodes
from handful.heads.base import Head, normalize_vectors
from handful.heads.registry import HEADS, make_head
from handful.inference.engine import create_engine

IMAGES_PER_CLASS = 100
ROUND_COUNT = 5
# In one timed round of handful. EasyFSL runs a fifth of them, or a hundredth with an iterative head.
TIMED_EPISODE_COUNT = 2000
COMPARED_EPISODE_COUNT = 600
Preprocessor = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
Sampler = Callable[[int], Episodes]


class Matching(methods.MatchingNetworks):
    """Without the context encoders, which would need training."""

    def encode_support_features(self, features: Tensor) -> Tensor:
        return features

    encode_query_features = encode_support_features


class PtMap(methods.PTMAP):
    """Without its own power transform, which drops negative features."""

    def compute_features(self, features: Tensor) -> Tensor:
        return features


def create_easyfsl_method(head: Head) -> tuple[methods.FewShotClassifier, Preprocessor]:
    """Return EasyFSL's method with the settings of `head`, and the preprocessing that `head` includes."""

    def preprocess_jointly(support: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        return head.preprocess_embeddings(torch.cat([support, queries])[None])[0].split(
            [len(support), len(queries)]
        )

    def center_on_support(support: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        center = support.mean(0)
        return normalize_vectors(support - center), queries - center

    match head.name:
        case "prototype":
            return methods.PrototypicalNetworks(), lambda support, queries: (support, queries)
        case "simpleshot":
            return methods.SimpleShot(), center_on_support
        case "matching":
            return Matching(feature_dimension=384), lambda support, queries: (
                support,
                head.scale * normalize_vectors(queries),
            )
        case "cosine":
            method = methods.Finetune(
                fine_tuning_steps=head.steps, fine_tuning_lr=head.rate, temperature=head.scale
            )
            return method, lambda support, queries: (normalize_vectors(support), queries)
        case "bd-cspn":
            return methods.BDCSPN(), preprocess_jointly
        case "laplacian":
            return methods.LaplacianShot(), preprocess_jointly
        case "tim":
            return methods.TIM(fine_tuning_steps=head.steps, fine_tuning_lr=head.rate), preprocess_jointly
        case "pt-map":
            return PtMap(), preprocess_jointly
    raise LookupError(head.name)


@torch.no_grad()
def score_with_easyfsl(head: Head, episodes: Episodes, embeddings: Tensor) -> Tensor:
    """Call EasyFSL directly, without its sampler or a DataLoader, which is its fastest use."""
    method, preprocess = create_easyfsl_method(head)
    labels, targets, outcomes = episodes.support_labels, episodes.query_labels, []
    for support, queries in zip(episodes.support, episodes.queries, strict=True):
        support, queries = preprocess(embeddings[support], embeddings[queries])
        method.process_support_set(support, labels)
        outcomes.append(method(queries).argmax(1) == targets)
    return torch.stack(outcomes)


def load_embeddings(dataset: Dataset, indices: np.ndarray, cache_path: Path | None) -> Tensor:
    if cache_path and cache_path.exists():
        return torch.load(cache_path)
    engine = create_engine(load_encoder(defaults.ENCODER))
    embeddings = encode_dataset(engine, dataset, torch.from_numpy(indices)).cpu()
    if cache_path:
        torch.save(embeddings, cache_path)
    return embeddings


def measure_throughput(score: Callable[[Episodes], Tensor], sample: Sampler, episode_count: int) -> float:
    start = time.perf_counter()
    score(sample(episode_count))
    return episode_count / (time.perf_counter() - start)


def compare_head(head: Head, embeddings: Tensor, sample: Sampler) -> list[str]:
    """Return the table cells from "5-shot" on."""
    score_handful = partial(score_episodes, head, embeddings=embeddings, query_embeddings=embeddings)
    score_easyfsl = partial(score_with_easyfsl, head, embeddings=embeddings)
    is_in_easyfsl = head.name not in {"hellinger-shared", "imprint", "linear"}
    is_correct = score_handful(sample(COMPARED_EPISODE_COUNT))
    easyfsl_episode_count = TIMED_EPISODE_COUNT // (100 if hasattr(head, "steps") else 5)
    throughputs, easyfsl_throughputs = [], []
    for _ in range(ROUND_COUNT):
        throughputs.append(measure_throughput(score_handful, sample, TIMED_EPISODE_COUNT))
        if is_in_easyfsl:
            easyfsl_throughputs.append(measure_throughput(score_easyfsl, sample, easyfsl_episode_count))
    cells = [f"{100 * is_correct.double().mean():.2f}", f"{statistics.median(throughputs):,.0f}"]
    if not is_in_easyfsl:
        return [*cells, "", "", "", ""]
    is_easyfsl_correct = score_easyfsl(sample(COMPARED_EPISODE_COUNT))
    return [
        *cells,
        f"{100 * is_easyfsl_correct.double().mean():.2f}",
        f"{statistics.median(easyfsl_throughputs):,.0f}",
        f"{100 * (is_correct == is_easyfsl_correct).double().mean():.2f}",
        f"{np.median(np.divide(throughputs, easyfsl_throughputs)):.1f}x",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("--cache", type=Path, help="Keeps the embeddings for another run.")
    arguments = parser.parse_args()
    dataset = open_dataset("cifar-fs", arguments.root, "val")
    indices = np.arange(len(dataset.labels)).reshape(len(dataset.classes), -1)[:, :IMAGES_PER_CLASS].ravel()
    embeddings = load_embeddings(dataset, indices, arguments.cache)

    def sample(episode_count: int, shot: int = 5) -> Episodes:
        return sample_episodes(dataset.labels[indices], dataset.classes, 5, shot, 15, episode_count, 0)

    print_machine()
    print_header(
        ["Head", "1-shot", "5-shot", "Episodes/s", "EasyFSL 5-shot", "Its episodes/s", "Agree, %", "Ratio"]
    )
    for head in map(make_head, HEADS):
        if head.requires_variance or head.name == "hellinger":  # On this encoder it is `hellinger-shared`.
            continue
        one_shot_accuracy = (
            100
            * score_episodes(head, sample(COMPARED_EPISODE_COUNT, 1), embeddings, embeddings).double().mean()
        )
        print_row(
            head.name + " (transductive)" * head.transductive,
            f"{one_shot_accuracy:.2f}",
            *compare_head(head, embeddings, sample),
        )


if __name__ == "__main__":
    main()
