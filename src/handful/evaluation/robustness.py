"""The attack harness: perturbations of images against any differentiable model from images to logits."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from handful._utils.hardware import select_device
from handful._utils.parallel import map_without_gradients
from handful._utils.progress import track_progress
from handful._utils.torch_state import fork_random_state, lock_device, use_ieee_float32
from handful.encoders.encoder import Encoder, disable_fused_attention
from handful.errors import HandfulError
from handful.evaluation.conditions import Perturbation
from handful.inference.torch_engine import select_encoder_precision
from handful.perturbations.attacks import compute_margin, run_auto_attack, run_fgsm, run_pgd
from handful.perturbations.corruptions import CORRUPTIONS

M = TypeVar("M", bound=nn.Module)
LogitFunction = Callable[[Tensor], Tensor]  # Images [N, 3, H, W] in [0, 1] to logits [N, C].

PGD_STEPS = 20
_DECISIVE_MARGIN = 1.0  # A wrong class's margin in the logits that no rounding undoes.
_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS = 4 * 224 * 224, 64 * 224 * 224


class AttackSample(NamedTuple):
    image: Tensor  # [1, 3, H, W]
    target: int
    seed: int


def copy_for_attack(module: M) -> M:
    """Return a frozen copy, on the fastest device, of an encoder or of a module that holds one."""
    module = copy.deepcopy(module).eval().requires_grad_(False)
    with lock_device(device := select_device()):
        return module.to(device).to(memory_format=_find_encoder(module).memory_format)


def get_attack_batch_size(encoder: Encoder) -> int:
    pixel_count = _CPU_BATCH_PIXELS if encoder.mean.device.type == "cpu" else _GPU_BATCH_PIXELS
    return max(1, pixel_count // encoder.spec.size**2)


def corrupt_images(images: Tensor, corruption: Perturbation, generator: torch.Generator) -> Tensor:
    return CORRUPTIONS[corruption.kind].apply(images, corruption.strength, generator)


@use_ieee_float32()
def attack_images(
    model: LogitFunction,
    images: Tensor,
    targets: Tensor,
    attack: Perturbation,
    generator: torch.Generator,
    stop_margin: float = torch.inf,
) -> Tensor:
    """Return `images` changed so that `model` misses `targets`. PGD ends early beyond `stop_margin`."""

    def compute_logits(candidates: Tensor) -> Tensor:
        logits = model(candidates)
        if candidates.requires_grad and torch.is_grad_enabled() and not logits.requires_grad:
            raise HandfulError("An attack needs gradients, but the network or the head detaches its output.")
        return logits

    def compute_objective(candidates: Tensor) -> Tensor:
        return compute_margin(compute_logits(candidates), targets)

    if attack.kind == "fgsm":
        return run_fgsm(compute_objective, images, attack.strength)
    if attack.kind == "pgd":
        return run_pgd(
            compute_objective, images, attack.strength, attack.steps, generator, stop_threshold=stop_margin
        )
    class_count = model(images[:1]).shape[1]
    with fork_random_state(images.device):  # AutoAttack seeds the default generators.
        return run_auto_attack(
            compute_logits, images, targets, class_count, attack.strength, generator.initial_seed()
        )


def count_robust_correct(
    model: nn.Module,
    load_sample: Callable[[int], AttackSample],
    indices: Sequence[int],
    epsilons: Sequence[float],
) -> list[int]:
    """Return how many of the samples `indices` stay correct under PGD, at each of the ascending `epsilons`.

    The attack searches in the machine's fastest precision, and float32 decides whether it succeeded.
    """
    reference_model = search_model = copy_for_attack(model)
    device = select_device()
    if (precision := select_encoder_precision(_find_encoder(model), device)) == "bfloat16":
        search_model = copy_for_attack(model)
        _find_encoder(search_model).network.bfloat16()

    @torch.inference_mode(False)
    def count_robust_epsilons(index: int) -> int:
        image, target, seed = load_sample(index)
        generator = torch.Generator().manual_seed(seed)
        with lock_device(device):
            image, targets = image.to(device), torch.tensor([target], device=device)
            # From the largest down: a success is quick, and a failure settles all smaller epsilons.
            for count in range(len(epsilons), 0, -1):
                attack = Perturbation("pgd", epsilons[count - 1], PGD_STEPS)
                attacked = attack_images(search_model, image, targets, attack, generator, _DECISIVE_MARGIN)
                if reference_model(attacked).argmax(1) == targets:
                    return count
        return 0

    with disable_fused_attention(_find_encoder(search_model), precision), use_ieee_float32():
        counts = list(
            track_progress(map_without_gradients(count_robust_epsilons, indices), "Attacking", len(indices))
        )
    return [sum(count > index for count in counts) for index in range(len(epsilons))]


def _find_encoder(module: nn.Module) -> Encoder:
    return next(submodule for submodule in module.modules() if isinstance(submodule, Encoder))
