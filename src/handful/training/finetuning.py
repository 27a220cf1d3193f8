"""FLAT's second stage: imprint the novel classes' weights, then fine-tune. `fit` tunes an encoder with it."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from handful._utils.progress import show_progress
from handful.datasets.dataset import UNLABELLED, Dataset
from handful.encoders.encoder import Encoder
from handful.errors import HandfulError
from handful.evaluation.conditions import Perturbation
from handful.evaluation.embeddings import encode_dataset
from handful.evaluation.evaluator import Evaluator
from handful.evaluation.metrics import Result
from handful.heads.base import Head, State, Support, normalize_vectors
from handful.heads.imprint import ImprintHead
from handful.inference.engine import create_engine
from handful.schema import TrainingProgress
from handful.training.callbacks import Callback, TrainingState
from handful.training.loop import Trainer
from handful.training.recipe import Finetuning, Recipe, dump_config
from handful.training.tuning_config import TuningConfig

_BASE_SAMPLE_SIZE = 200


@dataclass(frozen=True)
class CosineClassifier:
    weights: Tensor  # [classes, embedding_dim]
    scale: float = ImprintHead.scale

    @classmethod
    def from_loss(cls, loss: Any) -> Self:
        return cls(normalize_vectors(loss.weights.detach().cpu()), float(loss.log_scale.detach().exp()))


@dataclass(frozen=True)
class FinetunedHead(Head):
    """Scores with the fine-tuned classifier, whatever the support."""

    name = "finetuned"
    classifier: CosineClassifier

    def fit(self, support: Support) -> State:
        return {"weights": self.classifier.weights[None].to(support.embeddings)}

    def score(self, state: State, queries: Tensor) -> Tensor:
        return ImprintHead(self.classifier.scale).score(state, queries)


@dataclass
class TimeBudget(Callback):
    """Sets the length of the run from its speed so far. Short tuning cannot spare steps for timing."""

    progress: TrainingProgress
    minutes: float

    def on_step_end(self, state: TrainingState) -> None:
        self.progress.steps = round(state.step * 60 * self.minutes / max(self.progress.seconds, 1e-3))


def compute_embeddings(encoder: Encoder, dataset: Dataset) -> Tensor:
    """Return the embeddings that the losses see, without test-time options or log-variances."""
    engine = create_engine(Encoder(encoder.spec.without_test_time_options(), encoder.network))
    with show_progress(False):
        outputs = encode_dataset(engine, dataset, torch.arange(len(dataset.labels)))
    return outputs[:, : encoder.spec.gaussian_dim or None].cpu()


def imprint_weights(
    encoder: Encoder, examples: Dataset, base: CosineClassifier | None = None
) -> CosineClassifier:
    """Append a weight for each novel class to `base`, whose classes come first in `examples`."""
    base_count = len(base.weights) if base else 0
    novel = examples.select_classes(examples.classes[base_count:])
    support = Support.from_labels(compute_embeddings(encoder, novel)[None], torch.from_numpy(novel.labels))
    means = support.normalize_embeddings().means[0]
    if base is None:
        return CosineClassifier(normalize_vectors(means))
    # Learnt weights lack the mean of all embeddings. Imprinted weights with it would always score highest.
    is_sampled = (examples.labels < base_count) & (examples.compute_ranks() < _BASE_SAMPLE_SIZE / base_count)
    base_mean = normalize_vectors(compute_embeddings(encoder, examples.select_rows(is_sampled))).mean(0)
    return CosineClassifier(torch.cat([base.weights, normalize_vectors(means - base_mean)]), base.scale)


def finetune(
    encoder: Encoder,
    examples: Dataset,
    config: Finetuning,
    base: CosineClassifier | None = None,
    seed: int = 0,
) -> tuple[Encoder, CosineClassifier]:
    """Return a tuned copy of the encoder, and its classifier. Every class is sampled equally often."""
    classifier = imprint_weights(encoder, examples, base)
    if not config.imprint:
        classifier = replace(classifier, weights=classifier.weights[: len(base.weights) if base else 0])
    return _run_tuning(encoder, examples, config.build_recipe(encoder.spec.size), classifier, seed)


def tune_encoder(encoder: Encoder, dataset: Dataset, config: TuningConfig) -> Encoder:
    """Return a copy of `encoder` that is tuned on `dataset`, whose UNLABELLED images come first."""
    if isinstance(config, Finetuning):
        return finetune(encoder, dataset, config)[0]
    classifier = imprint_weights(encoder, dataset.select_rows(dataset.labels != UNLABELLED))
    return _run_tuning(
        encoder, dataset, config.build_recipe(encoder.spec.size), classifier, 0, config.minutes
    )[0]


def evaluate_finetuned(
    evaluator: Evaluator, config: Finetuning, perturbation: Perturbation | None = None
) -> Result:
    """Fine-tune a copy of the evaluator's encoder on each episode's support, and score the queries."""

    def adapt_encoder(support: Dataset, seed: int) -> tuple[Encoder, Head]:
        encoder, classifier = finetune(evaluator.encoder, support, config, seed=seed)
        return encoder, FinetunedHead(classifier)

    result = evaluator.run_adapted(adapt_encoder, perturbation)
    result.settings["head_settings"] = dump_config(config)
    return result


def _run_tuning(
    encoder: Encoder,
    examples: Dataset,
    recipe: Recipe,
    classifier: CosineClassifier,
    seed: int,
    minutes: float | None = None,
) -> tuple[Encoder, CosineClassifier]:
    """Train a copy of `encoder` in memory. `classifier` initialises the weights of the first classes."""
    trainer = Trainer(recipe, examples, seed, encoder=encoder)
    if loss := dict(trainer.learner.losses).get("classes"):
        loss.weights.data[: len(classifier.weights)] = classifier.weights
        loss.log_scale.data.fill_(classifier.scale).log_()
    progress = TrainingProgress({}, recipe.count_steps(len(examples.labels)), is_compiled=False)
    try:
        trainer.run(progress, [TimeBudget(progress, minutes)] if minutes else [], "Fine-tuning")
    except FloatingPointError as error:
        raise HandfulError(
            "Fine-tuning failed: the loss is not finite. "
            f"Lower optimiser.rate from {recipe.optimizer.learning_rate:g}."
        ) from error
    tuned = trainer.learner.encoder.eval().requires_grad_(False).cpu()
    tuned.to(memory_format=torch.contiguous_format).zero_grad()
    return tuned, CosineClassifier.from_loss(loss) if loss else classifier
