"""From pixels to the features that a classifier scores."""

import math

import torch
from torch import Tensor

from handful.classifier.signatures import SIGNATURE_SHAPE, compute_signatures
from handful.data.transforms import resize_images
from handful.encoders.encoder import Encoder
from handful.heads.base import normalize_vectors
from handful.perturbations.noise import add_noise, denoise_images

VIEW_WEIGHTS = (1.0, 0.5, 0.2)  # The image, an enlarged centre crop, and a noisy copy.
_CROP_MARGIN = 0.19
_VIEW_NOISE_SIGMA = 0.15
_FLAT_CONTRAST = 0.15  # The standard deviation of the pixels below which an image counts as flat.


def compute_features(encoder: Encoder, images: Tensor) -> Tensor:
    """Return the layers of images [N, 3, H, W] side by side, each of norm 1, then any Gaussian."""
    return _concatenate_layers(encoder, encoder.extract_layers(_prepare_images(encoder, images)))


def compute_features_and_signatures(encoder: Encoder, images: Tensor) -> Tensor:
    """Return the features [N, D] and the flattened signatures side by side, from one forward pass."""
    images = _prepare_images(encoder, images)
    layers, feature_map = encoder.extract_layers_and_map(images)
    if feature_map is None:
        signatures = images.new_zeros(len(images), *SIGNATURE_SHAPE)
    else:
        signatures = compute_signatures(_subtract_flat_response(encoder, images, feature_map.float()))
    return torch.cat([_concatenate_layers(encoder, layers), signatures.flatten(1)], 1)


def split_signatures(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Split `compute_features_and_signatures` into features [N, D] and int8 signatures [N, C, H, W]."""
    dim = math.prod(SIGNATURE_SHAPE)
    return rows[:, :-dim].clone(), rows[:, -dim:].to(torch.int8).unflatten(1, SIGNATURE_SHAPE)


def create_views(image: Tensor, seed: int) -> Tensor:
    """Return a square image [1, 3, S, S] as the views that VIEW_WEIGHTS lists."""
    size = image.shape[-1]
    margin = int(size * _CROP_MARGIN)
    crop = resize_images(image[..., margin : size - margin, margin : size - margin], size)
    return torch.cat([image, crop, add_noise(image, _VIEW_NOISE_SIGMA, torch.Generator().manual_seed(seed))])


def _prepare_images(encoder: Encoder, images: Tensor) -> Tensor:
    return denoise_images(resize_images(images, encoder.spec.size, round_enlarged=True))


def _concatenate_layers(encoder: Encoder, layers: list[Tensor]) -> Tensor:
    if dim := encoder.spec.gaussian_dim:
        return torch.cat([normalize_vectors(layers[0][:, :dim]), layers[0]], 1)
    return torch.cat([normalize_vectors(layer) for layer in layers], 1)


def _subtract_flat_response(encoder: Encoder, images: Tensor, feature_map: Tensor) -> Tensor:
    """In a low-contrast image, zero padding makes a pattern that all images of that colour share."""
    if encoder.is_token_transformer:
        return feature_map
    variances, means = torch.var_mean(images, (2, 3), keepdim=True)
    contrasts = variances.mean(1, keepdim=True).sqrt()
    weights = (_FLAT_CONTRAST - contrasts).div(_FLAT_CONTRAST / 3).clamp(0, 1) * (contrasts > 0)
    if not (is_flat := weights.flatten() > 0).any():
        return feature_map
    flat_map = encoder.extract_layers_and_map(means[is_flat].expand(-1, *images.shape[1:]))[1]
    assert flat_map is not None
    return feature_map.index_add(0, is_flat.nonzero()[:, 0], -weights[is_flat] * flat_map)
