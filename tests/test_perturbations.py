"""Attacks and corruptions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn.datasets import load_sample_images

from handful.data.decoding import decode_image
from handful.data.transforms import convert_to_float
from handful.perturbations.attacks import compute_margin, run_auto_attack, run_fgsm, run_pgd
from handful.perturbations.corruptions import CORRUPTIONS, apply_blur

IMAGE = convert_to_float(torch.from_numpy(decode_image(load_sample_images().images[0], 48))[None])


def create_linear_task(class_count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weights = torch.randn(class_count, 3 * 4 * 4, generator=generator)
    images = (1.2 * torch.rand(12, 3, 4, 4, generator=generator) - 0.1).clamp(0, 1)

    def model(batch):
        return (batch.flatten(1) - 0.5) @ weights.T

    return model, weights, images, model(images).argmax(1)


@pytest.mark.parametrize("attack", [run_fgsm, run_pgd])
@given(epsilon=st.floats(0, 1), seed=st.integers(0, 99))
def test_attack_stays_within_epsilon_and_pixel_range(attack, epsilon, seed):
    model, _, images, targets = create_linear_task(3, seed)
    adversarial_images = attack(lambda batch: compute_margin(model(batch.sin()), targets), images, epsilon)
    assert (adversarial_images - images).abs().max() <= epsilon + 1e-7
    assert 0 <= adversarial_images.min() <= adversarial_images.max() <= 1
    assert epsilon or torch.equal(adversarial_images, images)


@pytest.mark.parametrize("attack", [run_fgsm, run_pgd])
def test_attack_finds_optimum_of_saturated_linear_model(attack):
    model, weights, images, targets = create_linear_task(2)
    optimal_images = images + 0.05 * (weights[1 - targets] - weights[targets]).sign().view_as(images)
    adversarial_images = attack(lambda batch: compute_margin(1e4 * model(batch), targets), images, 0.05)
    torch.testing.assert_close(adversarial_images, optimal_images.clamp(0, 1))


def test_margin_gradient_is_parallel_to_cross_entropy_gradient():
    logits = torch.randn(6, 5, generator=torch.Generator().manual_seed(0)).requires_grad_()
    targets = torch.arange(6) % 5
    margin_gradient, cross_entropy_gradient = (
        torch.autograd.grad(loss.sum(), logits)[0]
        for loss in (compute_margin(logits, targets), F.cross_entropy(logits, targets))
    )
    torch.testing.assert_close(F.normalize(margin_gradient), F.normalize(cross_entropy_gradient))
    assert torch.equal(compute_margin(logits, targets) > 0, logits.argmax(1) != targets)


@pytest.mark.parametrize("class_count", [2, 3, 5])
def test_auto_attack_misclassifies_exactly_the_vulnerable_images(class_count):
    model, weights, images, targets = create_linear_task(class_count)
    is_vulnerable = torch.zeros(len(images), dtype=torch.bool)
    for competing_weights in weights:
        optimal_images = (
            images + 0.04 * (competing_weights - weights[targets]).sign().view_as(images)
        ).clamp(0, 1)
        is_vulnerable |= model(optimal_images).argmax(1) != targets
    adversarial_images = run_auto_attack(model, images, targets, class_count, 0.04)
    assert 0 < is_vulnerable.sum() < len(images)
    assert torch.equal(model(adversarial_images).argmax(1) != targets, is_vulnerable)
    assert (adversarial_images - images).abs().max() <= 0.04 + 1e-7


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corruption_is_identity_at_zero_monotonic_and_seeded(kind):
    def corrupt_image(strength):
        return CORRUPTIONS[kind].apply(IMAGE, strength, torch.Generator().manual_seed(0))

    results = [corrupt_image(strength) for strength in (0, *CORRUPTIONS[kind].strengths)]
    errors = [float((result - IMAGE).norm()) for result in results]
    assert errors[0] == 0
    assert errors == sorted(set(errors))
    assert all(0 <= result.min() <= result.max() <= 1 for result in results)
    assert torch.equal(corrupt_image(CORRUPTIONS[kind].strengths[-1]), results[-1])


@pytest.mark.parametrize("sigma", [0.5, 1.5, 20])
def test_blur_matches_scipy_gaussian_filter(sigma):
    expected = ndimage.gaussian_filter(IMAGE.numpy(), (0, 0, sigma, sigma), mode="nearest")
    np.testing.assert_allclose(apply_blur(IMAGE, sigma), expected, atol=1e-5)
