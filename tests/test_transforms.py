"""Resizing, against independent implementations."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_sample_images

from handful.data.decoding import decode_image
from handful.data.transforms import convert_to_float, resize_images, resize_pixels

seeds = st.integers(0, 9999)


@st.composite
def draw_shapes(draw, use_lanczos):
    """Return (height, width, size). Lanczos applies from a size of four times the longer side."""
    height, width = (draw(st.integers(2, 12 if use_lanczos else 60)) for _ in range(2))
    threshold = 4 * max(height, width)
    return height, width, draw(st.integers(threshold, 80) if use_lanczos else st.integers(2, threshold - 1))


def generate_pixels(height, width, seed, low=0, high=255):
    return np.random.default_rng(seed).integers(low, high, (height, width, 3), np.uint8, endpoint=True)


def convert_to_tensor(pixels):
    return convert_to_float(torch.from_numpy(pixels)[None])


def resize_axis_with_lanczos(values, size):
    """Resample the first axis by a direct Lanczos-5 sum, normalised over the samples inside the image."""

    def compute_weight(offset):
        angle = math.pi * offset
        return 1.0 if abs(offset) < 1e-9 else 5 * math.sin(angle) * math.sin(angle / 5) / angle**2

    outputs = []
    for output_index in range(size):
        center = (output_index + 0.5) * len(values) / size - 0.5
        indices = [index for index in range(len(values)) if abs(index - center) < 5]
        weights = [compute_weight(index - center) for index in indices]
        outputs.append(np.average(values[indices], 0, weights))
    return np.stack(outputs)


def resize_with_lanczos(pixels, size):
    rows = resize_axis_with_lanczos(pixels.astype(float), size)
    return resize_axis_with_lanczos(rows.swapaxes(0, 1), size).swapaxes(0, 1).clip(0, 255)


@example(shape=(8, 5, 31), seed=0)  # The largest size that is bicubic.
@example(shape=(16, 40, 16), seed=0)
@given(draw_shapes(use_lanczos=False), seeds)
def test_bicubic_tensor_matches_antialiased_interpolate(shape, seed):
    height, width, size = shape
    images = torch.rand(2, 3, height, width, generator=torch.Generator().manual_seed(seed))
    expected = F.interpolate(images.double(), size, mode="bicubic", antialias=True).clamp(0, 1).float()
    for round_enlarged in (False, True):
        torch.testing.assert_close(resize_images(images, size, round_enlarged), expected, atol=2e-5, rtol=0)


@given(draw_shapes(use_lanczos=False), seeds)
def test_bicubic_tensor_matches_pillow_in_floating_point(shape, seed):
    height, width, size = shape
    images = convert_to_tensor(generate_pixels(height, width, seed))
    planes = [
        Image.fromarray(plane).resize((size, size), Image.Resampling.BICUBIC) for plane in images[0].numpy()
    ]
    np.testing.assert_allclose(resize_images(images, size)[0], np.stack(planes).clip(0, 1), atol=2e-5)


@example(shape=(8, 5, 32), seed=0)  # The smallest size that is Lanczos.
@given(draw_shapes(use_lanczos=True), seeds)
def test_lanczos_paths_match_direct_sum(shape, seed):
    height, width, size = shape
    pixels = generate_pixels(height, width, seed)
    expected = resize_with_lanczos(pixels, size)
    actual = 255 * resize_images(convert_to_tensor(pixels), size)[0].permute(1, 2, 0)
    np.testing.assert_allclose(actual, expected, atol=0.01)
    np.testing.assert_allclose(resize_pixels(Image.fromarray(pixels), size), expected, atol=0.501)


@given(draw_shapes(use_lanczos=True), seeds)
def test_rounded_lanczos_tensor_equals_numpy_path(shape, seed):
    height, width, size = shape
    pixels = generate_pixels(height, width, seed)
    expected = convert_to_tensor(resize_pixels(Image.fromarray(pixels), size))
    errors = 255 * (resize_images(convert_to_tensor(pixels), size, round_enlarged=True) - expected).abs()
    assert errors.max() < 1.001
    assert (errors > 0.001).float().mean() < 0.01  # A tie may round either way.


@example(shape=(8, 5, 31), seed=0)
@given(draw_shapes(use_lanczos=False).filter(lambda shape: max(shape[:2]) < 6 * shape[2]), seeds)
def test_bicubic_tensor_matches_numpy_path(shape, seed):
    """Pillow box-filters first from a factor of 6, and rounds and clips after each axis."""
    height, width, size = shape
    pixels = generate_pixels(height, width, seed, low=40, high=215)
    expected = convert_to_tensor(resize_pixels(Image.fromarray(pixels), size))
    torch.testing.assert_close(
        resize_images(convert_to_tensor(pixels), size), expected, atol=1.2 / 255, rtol=0
    )


@pytest.mark.parametrize("shape", [(640, 427), (150, 200), (32, 20), (1500, 1400)])
def test_resized_tensor_matches_decoded_image(shape):
    image = Image.fromarray(load_sample_images().images[0]).resize(shape)
    original, expected = (convert_to_tensor(decode_image(image, size)) for size in (None, 224))
    assert (resize_images(original, 224) - expected).abs().mean() < 1 / 255


def test_upsampling_reconstructs_sinusoid():
    def generate_sinusoid(size):
        phases = 2 * torch.pi * 6 * (torch.arange(size) + 0.5) / size
        return 0.5 + 0.4 * phases.sin().expand(1, 3, size, size)

    assert (resize_images(generate_sinusoid(32), 224) - generate_sinusoid(224))[
        ..., 35:-35
    ].abs().max() < 0.003


@pytest.mark.parametrize("size", [1, 3, 16])
def test_single_pixel_resizes_to_constant_image(size):
    pixels = generate_pixels(1, 1, seed=0)
    assert np.array_equal(resize_pixels(Image.fromarray(pixels), size), np.tile(pixels, (size, size, 1)))
    images = convert_to_tensor(pixels)
    torch.testing.assert_close(resize_images(images, size), images.expand(1, 3, size, size))


@pytest.mark.parametrize("size", [3, 7, 20])
def test_gradient_matches_finite_differences_and_ignores_rounding(size):
    images = convert_to_tensor(generate_pixels(4, 5, 0, low=90, high=165)).double().requires_grad_()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        assert torch.autograd.gradcheck(lambda inputs: resize_images(inputs, size), images, fast_mode=True)
    expected, actual = (
        torch.autograd.grad(resize_images(images, size, round_enlarged).sum(), images)[0]
        for round_enlarged in (False, True)
    )
    torch.testing.assert_close(actual, expected)
