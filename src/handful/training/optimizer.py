"""The optimiser and its learning rate."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from timm.optim import Muon
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from handful._utils.hardware import Precision
from handful.errors import HandfulError
from handful.training.recipe import Optimiser

_WARMUP_FRACTION = 0.15


class _Float32Casts(TorchFunctionMode):
    """Turns this thread's casts to bfloat16 into casts to float32."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") is torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **kwargs)


class _Float32Muon(Muon):
    """timm's Muon has no parameter for its bfloat16 orthogonalisation, which is slow where it is emulated."""

    def step(self, closure: Any = None) -> Any:
        with _Float32Casts():
            return super().step(closure)


def create_optimizer(
    config: Optimiser, model: nn.Module, pretrained_modules: list[nn.Module], precision: Precision
) -> torch.optim.Optimizer:
    """Return an optimiser whose groups have an `lr_multiplier`. Biases, norms and scales are not decayed."""
    pretrained = [parameter for module in pretrained_modules for parameter in module.parameters()]
    multipliers = {
        parameter: config.depth_decay ** (index / len(pretrained))
        for index, parameter in enumerate(pretrained)
    }
    grouped = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            grouped[multipliers.get(parameter, config.lr_multiplier), parameter.ndim > 1].append(parameter)
    if not grouped:
        raise HandfulError("With network.learns = 'nothing', the recipe needs a loss that has weights.")
    groups = [
        {"params": parameters, "lr_multiplier": multiplier, "weight_decay": config.weight_decay * is_decayed}
        for (multiplier, is_decayed), parameters in grouped.items()
    ]
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, momentum=0.9)
    if config.name == "muon":
        muon_class = Muon if precision == "bfloat16" else _Float32Muon
        return muon_class(groups, config.learning_rate, momentum=0.9, nesterov=True)
    return torch.optim.AdamW(groups, config.learning_rate, fused=True)


def compute_learning_rate(config: Optimiser, step: int, step_count: int) -> float:
    """Return the scheduled rate. One cycle is a linear warm-up, then a cosine decay."""
    if config.schedule == "constant":
        return config.learning_rate
    fraction = (step + 0.5) / step_count
    if config.schedule == "tenths":
        return config.learning_rate * 0.1 ** (fraction // config.decay_interval)
    decay = (1 + math.cos(math.pi * (fraction - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2
    return config.learning_rate * (fraction / _WARMUP_FRACTION if fraction < _WARMUP_FRACTION else decay)


def flatten_optimizer_state(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    return {
        f"{index}.{name}": value
        for index, state in optimizer.state_dict()["state"].items()
        for name, value in state.items()
        if isinstance(value, Tensor)
    }


def load_optimizer_state(optimizer: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    states: dict[int, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        index, name = key.split(".")
        parameter = parameters[int(index)]
        if tensor.shape == parameter.shape:  # The fused step reads a moment in its parameter's memory format.
            tensor = torch.empty_like(parameter).copy_(tensor)
        states.setdefault(int(index), {})[name] = tensor
    optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
