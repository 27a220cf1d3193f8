"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from handful import defaults
from handful._utils.formatting import parse_number
from handful.errors import HandfulError

if TYPE_CHECKING:
    from handful.evaluation.conditions import Perturbation
    from handful.evaluation.evaluator import Evaluator

_ENCODER_HELP = "A timm model name, a registered backbone's name, or a file that handful wrote."
HEAD_HELP = (
    "hellinger (which selects hellinger-shared or hellinger-learnt), prototype, simpleshot, matching, "
    "imprint, linear, cosine, or a registered head's name."
)

ModelFile = Annotated[Path, Argument(metavar="MODEL", help="A file that `handful fit` wrote.")]
LabelledData = Annotated[
    Path, Argument(metavar="DATA", help="A directory of class directories, a label list or a Parquet file.")
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="List the images that cannot be read, and continue without them.")
]
EncoderName = Annotated[str, Option("--encoder", help=_ENCODER_HELP)]
Weights = Annotated[
    Path | None, Option(help="A local weights file for a timm model or a registered backbone.")
]
Size = Annotated[int | None, Option(help="The encoder's input size in pixels. [default: a timm model's own]")]
Data = Annotated[
    str,
    Option(
        help="cifar-fs, fc100, mini-imagenet, tiered-imagenet, cub, or your own directory, CSV or Parquet "
        "file."
    ),
]
Root = Annotated[Path | None, Option(help="The directory or archive that holds the benchmark's images.")]
Partial = Annotated[bool, Option("--partial", help="Run on a benchmark that lacks classes or images.")]
SplitSeed = Annotated[int, Option(help="The seed that splits your own data by class.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a recipe key, as in network.attention=false."),
]
Finetune = Annotated[bool, Option("--finetune", help="Train the whole encoder on the examples first.")]
Strengths = Annotated[
    str | None, Option(help="Perturbation strengths, as in 1/255,8/255. [default: each kind's own]")
]


@dataclass(frozen=True)
class EpisodeOptions:
    """The options of both `evaluate` and `sweep`."""

    encoder: Annotated[str, Argument(metavar="ENCODER", help=_ENCODER_HELP)]
    data: Data
    root: Root = None
    split: Annotated[str, Option(help="The classes to use: train, val, test or all.")] = "test"
    way: Annotated[int, Option(help="The number of classes in an episode.")] = 5
    shot: Annotated[int, Option(help="The number of examples of each class.")] = 1
    queries: Annotated[int, Option(help="The number of queries of each class.")] = 15
    episodes: Annotated[int, Option(help="The number of episodes.")] = 600
    seed: Annotated[int, Option(help="The seed of the episodes and the perturbations.")] = 0
    head: Annotated[str, Option(help=f"{HEAD_HELP} Transductive: bd-cspn, laplacian, tim or pt-map.")] = (
        defaults.HEAD
    )
    steps: Annotated[int, Option(help="The number of PGD steps.")] = 20
    transfer_from: Annotated[
        str | None, Option(metavar="ENCODER", help="Compute the attack on this other encoder.")
    ] = None
    weights: Weights = None
    size: Annotated[
        int | None,
        Option(
            help="The encoder's input size in pixels. "
            "[default: a timm model's own; the data set's for a registered backbone]"
        ),
    ] = None
    partial: Partial = False
    allow_trained_classes: Annotated[
        bool, Option("--allow-trained-classes", help="Run on classes that the encoder was trained on.")
    ] = False
    split_seed: SplitSeed = 0
    as_json: Annotated[bool, Option("--json", help="Print JSON, with every setting.")] = False

    def build_evaluator(self, perturbations: Sequence["Perturbation"]) -> "Evaluator":
        from handful.datasets.opening import open_dataset
        from handful.encoders.factory import is_custom_backbone
        from handful.encoders.files import load_encoder
        from handful.evaluation.evaluator import Evaluator

        if self.transfer_from and not (perturbations and all(item.is_attack for item in perturbations)):
            raise HandfulError("--transfer-from goes with attacks only.")
        open_split = functools.partial(
            open_dataset, self.data, self.root, self.split, partial=self.partial, split_seed=self.split_seed
        )
        if self.size is None and is_custom_backbone(self.encoder):
            dataset = open_split()
            encoder = load_encoder(self.encoder, self.weights, default_size=dataset.size)
        else:
            encoder = load_encoder(self.encoder, self.weights, self.size)
            dataset = open_split(photo_size=encoder.spec.size)
        evaluator = Evaluator(
            encoder,
            dataset,
            *(self.way, self.shot, self.queries, self.episodes, self.seed),
            transfer_from=self.transfer_from or None,
            allow_trained_classes=self.allow_trained_classes,
        )
        evaluator.settings |= {
            "encoder": self.encoder,
            "weights": self.weights and str(self.weights),
            "root": self.root and str(self.root),
            "transfer_from": self.transfer_from,
            "split_seed": self.split_seed,
        }
        return evaluator


def expand_episode_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the first parameter with the fields of `EpisodeOptions`, since Typer has no option groups."""
    shared = list(inspect.signature(EpisodeOptions).parameters.values())

    @functools.wraps(command)
    def run_command(**values: Any) -> None:
        command(EpisodeOptions(*(values.pop(parameter.name) for parameter in shared)), **values)

    return set_parameters(run_command, shared + list(inspect.signature(command).parameters.values())[1:])


def set_parameters(
    function: Callable[..., None], parameters: Sequence[inspect.Parameter]
) -> Callable[..., None]:
    """Set the signature that Typer reads from `function`, and return it."""
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    function.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return function


def parse_perturbation_series(
    kinds: str, strengths: str | None, steps: int = EpisodeOptions.steps
) -> list[list["Perturbation"]]:
    """Return one series for each kind in `--over`, at the strengths in `--strengths`."""
    from handful.evaluation.conditions import build_perturbation_series

    return build_perturbation_series(_split_list(kinds), map(parse_number, _split_list(strengths)), steps)


def _split_list(text: str | None) -> list[str]:
    return [item.strip() for item in text.split(",")] if text else []
