"""ANROT-HELANet's Table 7 and Figures 6 to 9: one autoencoder under three prior losses."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from torchvision.utils import save_image

from handful._utils.file_kinds import PNG
from handful._utils.filesystem import open_atomic_writer
from handful._utils.parallel import map_without_gradients
from handful._utils.progress import track_progress
from handful.datasets.dataset import Dataset
from handful.evaluation.fid import compute_frechet_distance, load_fid_network
from handful.reproduction.study import PUBLISHED, Row, Study, Table, Variant
from handful.training.learner import Learner

_PRIOR_LOSSES = {"KL": "prior-kl", "Wasserstein-2": "prior-wasserstein", "Hellinger": "prior"}
_PRIOR_WEIGHT = 0.01
_GRID_SIZE, _BATCH_SIZE = 8, 32

ImageLoader = Callable[[Tensor], Tensor]  # From indices to images.


def build_reconstruction_table(study: Study, paper_data: str) -> Table:
    variants = [
        Variant(f"vae-{label.lower()}", "vae", {"stages.images.losses": {"prior": 0} | {name: _PRIOR_WEIGHT}})
        for label, name in _PRIOR_LOSSES.items()
    ]
    network = load_fid_network(study.fid_encoder)
    runs = study.train_variants(variants, equal_steps=True)
    test_set = study.open_split("test", runs[0].encoder.spec.size)
    indices, grid_indices = (
        _select_indices(test_set, count) for count in (study.fid_image_count, _GRID_SIZE**2)
    )
    batches = indices.split(_BATCH_SIZE)

    def extract_features(load_images: ImageLoader) -> Tensor:
        results = map_without_gradients(lambda batch: network.embed(load_images(batch)), batches)
        return torch.cat(list(track_progress(results, "FID", len(batches))))

    get_real_features = cache(partial(extract_features, test_set.images))

    def measure_errors(reconstruct: ImageLoader) -> list[float]:
        errors = [(reconstruct(batch) - test_set.images(batch)).abs().mean((1, 2, 3)) for batch in batches]
        distance = compute_frechet_distance(get_real_features(), extract_features(reconstruct))
        return [distance, float(torch.cat(errors).mean())]

    _save_grid(test_set.images(grid_indices), study.output_directory / "originals.png")
    rows: list[Row] = []
    for label, variant, run in zip(_PRIOR_LOSSES, variants, runs, strict=True):
        reconstruct = partial(_reconstruct_images, run.directory.load_learner(), test_set)
        _save_grid(reconstruct(grid_indices), study.output_directory / f"{variant.name}.png")
        key_parts = [test_set.digest, network.name, len(indices)]
        distance, error = run.measure_once(key_parts, partial(measure_errors, reconstruct))
        cells: Row = {"FID": round(distance, 1), "FID: paper": PUBLISHED["anrot"]["fid"][label]}
        rows.append(
            {"Prior term": label, "Budget": run.format_budget(), **cells, "Pixel error": round(error, 4)}
        )
    notes = [
        *study.describe_setup(paper_data, "training budget not stated"),
        f"FID by {network.name}, between {len(indices):,} test images and what their means decode to.",
        "The paper's is by InceptionV3 on 10,000. Other networks or counts do not compare.",
        f"Images: originals.png, {', '.join(f'{variant.name}.png' for variant in variants)}.",
    ]
    return Table("Reconstruction", rows, notes)


def _select_indices(dataset: Dataset, max_count: int) -> Tensor:
    """Return evenly spaced indices, which cover every class since a data set is sorted by class."""
    count = min(max_count, len(dataset.labels))
    return torch.arange(count) * len(dataset.labels) // count


def _reconstruct_images(learner: Learner, dataset: Dataset, indices: Tensor) -> Tensor:
    images = dataset.images(indices)
    means = learner.encoder(images)[:, : learner.embedding_dim]
    return learner.losses["reconstruction"].decode(means, images.shape[-1])


def _save_grid(images: Tensor, path: Path) -> None:
    with open_atomic_writer(path, PNG) as temporary_path:
        save_image(images, temporary_path, "png", nrow=_GRID_SIZE)
