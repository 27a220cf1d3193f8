"""Noise estimation and denoising."""

import pytest
import torch
from sklearn.datasets import load_sample_images

from handful.data.decoding import decode_image
from handful.data.transforms import convert_to_float
from handful.perturbations.noise import add_noise, denoise_images, estimate_noise_level

IMAGES = torch.cat(
    [
        convert_to_float(torch.from_numpy(decode_image(image, 224))[None])
        for image in load_sample_images().images
    ]
)


@pytest.mark.parametrize("sigma", [0.02, 0.05, 0.1])
def test_estimated_noise_level_matches_added_sigma(sigma):
    noisy_images = add_noise(0.35 + 0.3 * IMAGES, sigma, torch.Generator().manual_seed(0))
    assert estimate_noise_level(noisy_images).tolist() == pytest.approx([sigma, sigma], rel=0.05)


def test_denoising_halves_error_and_preserves_clean_image_in_same_batch():
    images = torch.cat([add_noise(IMAGES[:1], 0.15, torch.Generator().manual_seed(0)), IMAGES[1:]])
    denoised_images = denoise_images(images)
    assert (denoised_images[0] - IMAGES[0]).norm() < (images[0] - IMAGES[0]).norm() / 2
    assert torch.equal(denoised_images[1], IMAGES[1])
