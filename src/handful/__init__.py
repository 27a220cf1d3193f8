"""Robust image classifiers from a handful of examples."""

import gc
import random
import sys
import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

from handful.errors import HandfulError, HandfulWarning, UnreadableImageError
from handful.version import __version__

if TYPE_CHECKING:
    from handful.api import export_onnx, heat_map, load_onnx, write_report
    from handful.classifier.episodic import evaluate_classifier
    from handful.classifier.estimator import Classifier, load
    from handful.classifier.prediction import Prediction
    from handful.classifier.summary import Summary
    from handful.datasets.dataset import Dataset
    from handful.datasets.opening import open_dataset
    from handful.encoders.backbones import register_backbone
    from handful.encoders.encoder import Encoder
    from handful.encoders.files import load_encoder, save_encoder
    from handful.evaluation.conditions import Perturbation
    from handful.evaluation.evaluator import Evaluator
    from handful.evaluation.metrics import Result
    from handful.heads.base import Head, Support
    from handful.heads.registry import make_head, register_head
    from handful.plugins import load_plugin
    from handful.training.augmentation import Batch
    from handful.training.callbacks import Callback, TrainingState
    from handful.training.loop import TrainingResult, train
    from handful.training.losses import Loss, LossContext, LossInputs, register_loss
    from handful.training.recipe import Finetuning
    from handful.training.recipe_files import load_recipe

_NAMES_BY_MODULE = {
    "api": ["export_onnx", "heat_map", "load_onnx", "write_report"],
    "classifier.episodic": ["evaluate_classifier"],
    "classifier.estimator": ["Classifier", "load"],
    "classifier.prediction": ["Prediction"],
    "classifier.summary": ["Summary"],
    "datasets.dataset": ["Dataset"],
    "datasets.opening": ["open_dataset"],
    "encoders.backbones": ["register_backbone"],
    "encoders.encoder": ["Encoder"],
    "encoders.files": ["load_encoder", "save_encoder"],
    "evaluation.conditions": ["Perturbation"],
    "evaluation.evaluator": ["Evaluator"],
    "evaluation.metrics": ["Result"],
    "heads.base": ["Head", "Support"],
    "heads.registry": ["make_head", "register_head"],
    "plugins": ["load_plugin"],
    "training.augmentation": ["Batch"],
    "training.callbacks": ["Callback", "TrainingState"],
    "training.loop": ["TrainingResult", "train"],
    "training.losses": ["Loss", "LossContext", "LossInputs", "register_loss"],
    "training.recipe": ["Finetuning"],
    "training.recipe_files": ["load_recipe"],
}
_MODULE_BY_NAME = {name: f"handful.{module}" for module, names in _NAMES_BY_MODULE.items() for name in names}

__all__ = ["HandfulError", "HandfulWarning", "UnreadableImageError", "__version__"]
__all__ += _MODULE_BY_NAME


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the command line starts without torch."""
    if not (module := _MODULE_BY_NAME.get(name)):
        raise AttributeError(f"module 'handful' has no attribute {name!r}")
    if module in sys.modules:
        return getattr(import_module(module), name)
    is_gc_enabled, random_state = gc.isenabled(), random.getstate()
    gc.disable()  # Importing torch otherwise sets off many full collections.
    try:
        with warnings.catch_warnings():  # Several dependencies add filters as they load.
            return getattr(import_module(module), name)
    finally:
        random.setstate(random_state)  # Importing rich draws from it.
        if not gc.get_freeze_count():  # This pair makes the new objects old without scanning them.
            gc.freeze()
            gc.unfreeze()
        if is_gc_enabled:
            gc.enable()
