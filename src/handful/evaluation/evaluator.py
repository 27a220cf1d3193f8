"""One encoder on one set of episodes, under any head and perturbation."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from handful._utils.progress import show_progress, track_progress
from handful._utils.torch_state import derive_seed, use_ieee_float32, use_torch_defaults
from handful.datasets.dataset import Dataset
from handful.encoders.encoder import Encoder
from handful.encoders.files import EncoderSource, load_encoder
from handful.errors import HandfulError, format_list
from handful.evaluation.conditions import Perturbation
from handful.evaluation.embeddings import encode_dataset, encode_with_cache
from handful.evaluation.episodes import Episodes, sample_episodes, score_episodes
from handful.evaluation.metrics import Result, build_result, concatenate_results
from handful.evaluation.robustness import (
    LogitFunction,
    attack_images,
    copy_for_attack,
    corrupt_images,
    get_attack_batch_size,
)
from handful.heads.base import Head, Support, compute_norm
from handful.heads.registry import make_head
from handful.inference.engine import FeatureFunction, create_engine
from handful.version import __version__

AdaptFunction = Callable[[Dataset, int], tuple[Encoder, Head]]  # From an episode's support and a seed.

# Heads' logits differ in scale a thousandfold. An attack sees them with this deviation over the classes.
_ATTACK_LOGIT_STD = 3.0


class Evaluator:
    """Few-shot accuracy on fixed episodes. Each clean image is encoded once, for any number of runs.

    Args:
        encoder: Anything that [`load_encoder`][handful.load_encoder] takes. A module is copied, so later
            changes to it do not reach this evaluator. A plain module gets images at the data set's size.
        dataset: A split from [`open_dataset`][handful.open_dataset].
        way: The number of classes in an episode.
        shot: The number of examples of each class.
        queries: The number of queries of each class.
        episodes: The number of episodes.
        seed: Fixes the episodes and the perturbations.
        transfer_from: Another encoder, which attacks are computed on.
        allow_trained_classes: Whether to accept classes that the encoder was trained on.
        use_cache: Whether to keep clean embeddings on disk. Those of your own network never are.

    Example:
        ```python
        evaluator = Evaluator(MyNetwork(), open_dataset("cifar-fs", split="val"), shot=5)
        print(evaluator.run("prototype").accuracy)
        print(evaluator.run(MyHead(), Perturbation("noise", 0.1)).accuracy)
        ```
    """

    def __init__(
        self,
        encoder: EncoderSource,
        dataset: Dataset,
        way: int = 5,
        shot: int = 1,
        queries: int = 15,
        episodes: int = 600,
        seed: int = 0,
        *,
        transfer_from: EncoderSource | None = None,
        allow_trained_classes: bool = False,
        use_cache: bool = True,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise HandfulError(
                f"dataset must come from handful.open_dataset, got a {type(dataset).__name__}."
            )
        self.dataset, self.seed, self.use_cache = dataset, seed, use_cache
        self._set_encoder(load_encoder(encoder, default_size=dataset.size))
        self.transfer_from = (
            None if transfer_from is None else load_encoder(transfer_from, default_size=dataset.size)
        )
        trained_classes = sorted(set(dataset.classes) & set(self.encoder.spec.trained_classes))
        if trained_classes and not allow_trained_classes:
            raise HandfulError(
                f"The encoder was trained on {len(trained_classes)} of these classes "
                f"({format_list(trained_classes, 5)}), so the accuracy would not be a few-shot one. Pass "
                "`allow_trained_classes=True` to measure it anyway."
            )
        self._set_episodes(
            sample_episodes(dataset.labels, dataset.classes, way, shot, queries, episodes, seed)
        )
        self.settings: dict[str, Any] = {
            "encoder": self.encoder.spec.name,
            "encoder_size": self.encoder.spec.size,
            "data": dataset.name,
            "split": dataset.split,
            "classes": len(dataset.classes),
            "images": len(dataset.labels),
            "image_size": dataset.size,
            "partial": dataset.partial,
            "notes": dataset.notes,
            "trained_classes": len(trained_classes),
            "way": way,
            "shot": shot,
            "queries": queries,
            "episodes": episodes,
            "seed": seed,
            "transfer_from": self.transfer_from and self.transfer_from.spec.name,
            "precision": self.engine.precision,
            "device": self.engine.device.type,
            "version": __version__,
        }

    @use_torch_defaults()
    @use_ieee_float32()
    def run(self, head: str | Head, perturbation: Perturbation | None = None) -> Result:
        """Fit `head` on each episode's support, and score it on the queries.

        Args:
            head: A [`Head`][handful.Head], or the name of one.
            perturbation: What is done to the queries. Attacks are white-box, through encoder and head.

        Returns:
            The accuracy of each episode, with every setting.
        """
        requested_head = make_head(head)
        head, columns = _resolve_head(requested_head, self.encoder)
        if head.transductive and perturbation and perturbation.kind == "auto":
            raise HandfulError(
                f"AutoAttack takes queries one by one, which '{head.name}' cannot score. Use pgd."
            )
        embeddings = self.get_embeddings()
        table = embeddings[:, columns].contiguous()
        is_correct = is_clean_correct = score_episodes(head, self.episodes, table, table)
        displacement = 0.0
        if perturbation and perturbation.strength and perturbation.is_attack:
            is_correct, displacement = self._score_under_attack(requested_head, perturbation)
        elif perturbation and perturbation.strength:
            perturbed = self.encode_corrupted(embeddings, perturbation)
            is_correct = score_episodes(head, self.episodes, table, perturbed[:, columns].contiguous())
            displacement = float(
                self._compute_displacements(embeddings, perturbed)[self.episodes.queries].mean()
            )
        return build_result(
            is_correct, is_clean_correct, displacement, self.describe_run(requested_head, perturbation)
        )

    def run_adapted(self, adapt: AdaptFunction, perturbation: Perturbation | None = None) -> Result:
        results, classes = [], list(map(str, range(self.episodes.way)))
        for index in track_progress(range(len(self.episodes)), "Episodes", len(self.episodes)):
            support = self.dataset.select_rows(self.image_indices[self.episodes.support[index]])
            support = replace(support, classes=classes, labels=self.episodes.support_labels.numpy())
            with show_progress(False):
                encoder, head = adapt(support, derive_seed(self.seed, index))
                results.append(self._select_episode(index, encoder).run(head, perturbation))
        return concatenate_results(results)

    def describe_run(self, requested_head: Head, perturbation: Perturbation | None) -> dict[str, Any]:
        head = _resolve_head(requested_head, self.encoder)[0]
        attack, corruption = (
            (perturbation, None) if perturbation and perturbation.is_attack else (None, perturbation)
        )
        return {
            "head": requested_head.name,
            "resolved_head": head.name,
            "classifier": False,
            "transductive": head.transductive,
            "learnt_variances": head.requires_variance,
            "head_settings": head.get_settings(),
            "attack": attack and attack.kind,
            "epsilon": attack and attack.strength,
            "steps": attack.steps if attack and attack.kind == "pgd" else None,
            "corruption": corruption and corruption.kind,
            "strength": corruption and corruption.strength,
            "noise": corruption.strength if corruption and corruption.kind == "noise" else None,
        } | self.settings

    def get_embeddings(self, encoder: Encoder | None = None) -> Tensor:
        encoder = encoder or self.encoder
        if encoder not in self._embeddings:
            engine = self.engine if encoder is self.encoder else create_engine(encoder)
            encode = encode_with_cache if self.use_cache else encode_dataset
            self._embeddings[encoder] = encode(engine, self.dataset, self.image_indices)
        return self._embeddings[encoder]

    def encode_corrupted(
        self, clean_features: Tensor, corruption: Perturbation, function: FeatureFunction = Encoder.forward
    ) -> Tensor:
        def corrupt_image(image: Tensor, index: int) -> Tensor:
            return corrupt_images(
                image, corruption, torch.Generator().manual_seed(derive_seed(self.seed, index))
            )

        rows, features = self.episodes.queries.unique(), clean_features.clone()
        corrupted = encode_dataset(
            self.engine, self.dataset, self.image_indices[rows], corrupt_image, function
        )
        features[rows] = corrupted.to(features.device)
        return features

    def attack_queries(
        self, model: LogitFunction, episode_index: int, attack: Perturbation, batch_size: int
    ) -> Tensor:
        images = self.dataset.images(self.image_indices[self.episodes.queries[episode_index]])
        generator = torch.Generator().manual_seed(derive_seed(self.seed, episode_index))
        batches = (
            tensor.to(self.engine.device).split(batch_size) for tensor in (images, self.episodes.query_labels)
        )
        return torch.cat(
            [
                attack_images(model, batch, targets, attack, generator)
                for batch, targets in zip(*batches, strict=True)
            ]
        )

    def _score_under_attack(self, requested_head: Head, attack: Perturbation) -> tuple[Tensor, float]:
        """Work in float32, since rounding blunts gradients and undoes attacks that barely succeed."""
        source_encoder, episodes = self.transfer_from or self.encoder, self.episodes
        target_copy = copy_for_attack(self.encoder)
        source_copy = copy_for_attack(source_encoder) if self.transfer_from else target_copy
        head, columns = _resolve_head(requested_head, self.encoder)
        source_head, source_columns = _resolve_head(requested_head, source_encoder)
        embeddings, source_embeddings = self.get_embeddings(), self.get_embeddings(source_encoder)
        labels = episodes.support_labels.to(self.engine.device)
        # A transductive head needs all of its queries together.
        batch_size = episodes.queries.shape[1] if head.transductive else get_attack_batch_size(source_copy)

        outcomes, displacements = [], []
        for index in track_progress(
            range(len(episodes)), f"Attacking at {attack.formatted_strength}", len(episodes)
        ):
            rows = episodes.support[index]
            source_support = Support.from_labels(source_embeddings[None, rows, source_columns], labels)
            model = _build_logit_function(source_copy, source_head, source_support)
            perturbed = _embed_in_batches(target_copy, self.attack_queries(model, index, attack, batch_size))
            logits = head(
                Support.from_labels(embeddings[None, rows, columns], labels), perturbed[None, :, columns]
            )
            outcomes.append(logits[0].argmax(1).cpu() == episodes.query_labels)
            displacements.append(self._compute_displacements(embeddings[episodes.queries[index]], perturbed))
        return torch.stack(outcomes), float(torch.cat(displacements).mean())

    def _compute_displacements(self, clean: Tensor, perturbed: Tensor) -> Tensor:
        means = slice(self.encoder.spec.gaussian_dim or None)
        return ((perturbed - clean)[:, means].norm(dim=1) / compute_norm(clean[:, means])[:, 0]).cpu()

    def _select_episode(self, index: int, encoder: Encoder) -> Self:
        evaluator, episodes = copy.copy(self), self.episodes
        support, queries = (
            self.image_indices[rows[[index]]] for rows in (episodes.support, episodes.queries)
        )
        evaluator._set_episodes(Episodes(support, queries, episodes.way))
        evaluator._set_encoder(encoder)
        evaluator.use_cache = False
        return evaluator

    def _set_encoder(self, encoder: Encoder) -> None:
        self.encoder, self.engine = encoder, create_engine(encoder)
        self._embeddings: dict[Encoder, Tensor] = {}

    def _set_episodes(self, episodes: Episodes) -> None:
        """Only the images that the episodes use are encoded, so the episodes index `image_indices`."""
        self.image_indices, rows = torch.cat([episodes.support, episodes.queries], 1).unique(
            return_inverse=True
        )
        support, queries = rows.tensor_split([episodes.support.shape[1]], 1)
        self.episodes: Episodes = Episodes(support, queries, episodes.way)


def _resolve_head(head: Head, encoder: Encoder) -> tuple[Head, slice]:
    """Return the head that runs on this encoder, and the columns of the encoder's output that it takes."""
    head = head.resolve(bool(encoder.spec.gaussian_dim))
    return head, slice(None if head.requires_variance else encoder.spec.gaussian_dim or None)


def _build_logit_function(encoder: Encoder, head: Head, support: Support) -> LogitFunction:
    state, column_count = head.fit(support), support.embeddings.shape[2]
    scale = _ATTACK_LOGIT_STD / float(head.score(state, support.embeddings).std(2).mean().clamp_min(1e-12))
    return lambda images: (
        scale * head.score(state, _embed_in_batches(encoder, images)[None, :, :column_count])[0]
    )


def _embed_in_batches(encoder: Encoder, images: Tensor) -> Tensor:
    batches = images.split(get_attack_batch_size(encoder))
    if len(batches) > 1 and images.requires_grad:  # Holds one batch's activations at a time.
        return torch.cat([checkpoint(encoder, batch, use_reentrant=False) for batch in batches])
    return torch.cat([encoder(batch) for batch in batches])
