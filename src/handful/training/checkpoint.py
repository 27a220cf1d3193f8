"""The files of a run: its checkpoint and its encoder."""

import hashlib
import inspect
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from handful._utils import tensor_file
from handful._utils.torch_state import fork_random_state
from handful.encoders.encoder import Encoder
from handful.encoders.factory import create_encoder
from handful.encoders.files import deserialize_encoder, save_encoder
from handful.errors import HandfulError
from handful.schema import TrainingProgress, dump_record, parse_record
from handful.training.callbacks import Callback, TrainingState
from handful.training.learner import Learner
from handful.training.optimizer import flatten_optimizer_state, load_optimizer_state
from handful.training.recipe import NetworkConfig, dump_config
from handful.training.recipe_files import parse_recipe
from handful.training.tracking import RunLog

CHECKPOINT_INTERVAL_SECONDS = 20

_LIBRARY_PACKAGES = {"handful", "timm", "torch", "torchvision", *sys.stdlib_module_names} - {"__main__"}


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path, self.log = path, RunLog(path)
        self.checkpoint_path = path / "checkpoint.safetensors"
        self.encoder_path = path / "encoder.safetensors"

    def resume(
        self, request: dict[str, Any], learner: Learner, optimizer: Optimizer
    ) -> TrainingProgress | None:
        """Load the checkpoint, if there is one, and return its progress."""
        if not self.checkpoint_path.exists():
            if self.encoder_path.exists() or self.log.path.exists():
                raise HandfulError(
                    f"{self.path} holds another run's results, without a checkpoint. Choose another `output`."
                )
            return None
        with tensor_file.open_tensor_file(self.checkpoint_path) as file:
            progress = parse_record(TrainingProgress, file.header["progress"])
            learner_state, optimizer_state = file.get_group("learner"), file.get_group("optimiser")
        # Keys that the checkpoint's release lacked take their defaults.
        progress.request["recipe"] = dump_config(parse_recipe(progress.request["recipe"]))
        if differences := _list_differences(progress.request, request, ""):
            raise HandfulError(
                f"{self.path} holds a run with other settings: {'; '.join(differences[:5])}. "
                "Repeat its command to resume it, or choose another `output`."
            )
        try:
            _group_stored_modules(learner).load_state_dict(learner_state)
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise HandfulError(
                f"{self.checkpoint_path} does not fit this network and its losses: {reason}"
            ) from error
        load_optimizer_state(optimizer, optimizer_state)
        return progress

    def read_encoder_state(self) -> dict[str, Tensor]:
        with tensor_file.open_tensor_file(self.encoder_path) as file:
            return file.get_group("encoder")

    @fork_random_state()
    def load_learner(self) -> Learner:
        """Return the selected encoder with the losses that were trained beside it, in float32."""
        with tensor_file.open_tensor_file(self.encoder_path) as file:
            training, encoder = file.header["training"], deserialize_encoder(file)
            recipe, spec = parse_recipe(training["request"]["recipe"]), encoder.spec
            network = NetworkConfig(gaussian=bool(spec.gaussian_dim), branch=recipe.network.branch)
            template = encoder
            if network.branch != "shared":  # A branch is rebuilt from the whole backbone.
                template = create_encoder(spec.name, spec.size, [], spec.attention).encoder
            learner = Learner(
                replace(recipe, network=network), training["classes"], spec.size, "float32", template
            )
            learner.encoder = encoder
            learner.losses.load_state_dict(file.get_group("terms"))
        return learner.eval().requires_grad_(False)


class Checkpointing(Callback):
    """Writes the encoder when it is the best so far, and the checkpoint at an interval."""

    def __init__(
        self, directory: RunDirectory, progress: TrainingProgress, learner: Learner, optimizer: Optimizer
    ) -> None:
        self.directory, self.progress, self.learner, self.optimizer = directory, progress, learner, optimizer
        self.last_save_time = time.monotonic()

    def on_train_start(self, state: TrainingState) -> None:
        if state.step < state.step_count:
            self._save_checkpoint()
            self.directory.log.truncate(state.step)

    def on_step_end(self, state: TrainingState) -> None:
        is_best = (self.progress.best or {}).get("step") == state.step
        if is_best:
            training = dump_record(self.progress) | {"classes": self.learner.classes}
            loss_state = self.learner.losses.state_dict()
            save_encoder(self.learner.encoder, self.directory.encoder_path, training, loss_state)
        is_due = time.monotonic() - self.last_save_time > CHECKPOINT_INTERVAL_SECONDS
        if is_best or is_due or "val_score" in state.metrics:
            self._save_checkpoint()

    def _save_checkpoint(self) -> None:
        header = {"kind": "checkpoint", "progress": dump_record(self.progress)}
        groups = {
            "learner": _group_stored_modules(self.learner).state_dict(),
            "optimiser": flatten_optimizer_state(self.optimizer),
        }
        tensor_file.write_tensor_file(self.directory.checkpoint_path, header, groups)
        self.last_save_time = time.monotonic()


def describe_components(learner: Learner, initial_encoder: Encoder | None) -> dict[str, str]:
    """Return the request's entries for a user's components, so that a run resumes only with the same ones."""
    modules = {
        f"losses.{name}": loss for name, loss in learner.losses.items() if _is_user_defined(type(loss))
    }
    modules |= {"network": learner.backbone} if learner.encoder.spec.is_custom else {}
    description: dict[str, str] = {}
    for name, module in modules.items():
        settings = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str)}
        description |= {f"{name}.{key}": repr(value) for key, value in settings.items() if key != "training"}
        description[f"the code of {name}"] = _hash_code(module)
    if initial_encoder:
        state = initial_encoder.network.state_dict()
        description["encoder"] = tensor_file.compute_checksum(initial_encoder.spec.name, state)
    return description


def _hash_code(root: nn.Module) -> str:
    """Hash the submodules' settings, their methods' bytecode, and the functions and constants those name."""
    parts: list[object] = []
    visited: set[CodeType] = set()

    def add_value(value: Any, namespace: dict[str, Any]) -> None:
        if isinstance(value, int | float | str):
            parts.append(value)
        elif isinstance(value, tuple | list | frozenset):
            for item in sorted(value, key=repr) if isinstance(value, frozenset) else value:
                add_value(item, namespace)
        elif isinstance(value, staticmethod):
            add_value(value.__func__, namespace)
        elif isinstance(value, FunctionType) and _is_user_defined(function := inspect.unwrap(value)):
            add_value((function.__code__, function.__defaults__), function.__globals__)
        elif isinstance(value, CodeType) and value not in visited:
            visited.add(value)
            parts.append((value.co_code, value.co_names))
            add_value([value.co_consts, *map(namespace.get, value.co_names)], namespace)

    for module in root.modules():
        parts.append(type(module).__name__)
        add_value([value for name, value in vars(module).items() if name != "training"], {})
        for module_class in filter(_is_user_defined, type(module).__mro__):
            add_value([value for value in vars(module_class).values() if callable(value)], {})
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def _is_user_defined(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARY_PACKAGES


def _group_stored_modules(learner: Learner) -> nn.Module:
    """Return the learner's modules under their keys in a checkpoint."""
    return nn.ModuleDict({"encoder": learner.encoder, "terms": learner.losses})


def _list_differences(stored: Any, requested: Any, key: str) -> list[str]:
    if isinstance(stored, dict) and isinstance(requested, dict):
        return [
            difference
            for name in stored | requested
            for difference in _list_differences(stored.get(name), requested.get(name), f"{key}.{name}")
        ]
    return [] if stored == requested else [f"{key[1:]} was {stored}, now {requested}"]
