"""`handful evaluate`."""

import json
from typing import TYPE_CHECKING, Annotated

from typer import Option

from handful import defaults
from handful._utils.formatting import parse_number
from handful.cli.options import EpisodeOptions, Finetune, expand_episode_options
from handful.cli.output import print_result
from handful.errors import HandfulError

if TYPE_CHECKING:
    from handful.evaluation.conditions import Perturbation


@expand_episode_options
def evaluate(
    options: EpisodeOptions,
    attack: Annotated[str | None, Option(help="fgsm, pgd or auto.")] = None,
    epsilon: Annotated[
        str | None, Option(help="The attack's size on pixels in [0, 1]. [default: 8/255]")
    ] = None,
    noise: Annotated[str | None, Option(metavar="SIGMA", help="Add Gaussian noise to the queries.")] = None,
    corruption: Annotated[
        str | None, Option(metavar="KIND:STRENGTH", help="blur, jpeg, contrast or fog, as in blur:1.5.")
    ] = None,
    classifier: Annotated[
        bool, Option("--classifier", help="Score the whole classifier that `fit` makes, not the head alone.")
    ] = False,
    finetune: Finetune = False,
    overrides: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Override a key of --finetune, as in finetune.steps=100."),
    ] = None,
) -> None:
    """Measure few-shot accuracy: clean, corrupted or under attack."""
    from handful.heads.registry import make_head
    from handful.training.recipe import Finetuning
    from handful.training.tuning_config import build_tuning_config

    tuning = build_tuning_config(finetune=finetune, overrides=overrides or [])
    if tuning and (classifier or options.head != defaults.HEAD):
        raise HandfulError("--finetune trains its own classifier, so it takes no --head or --classifier.")
    head = make_head(options.head)  # An unknown name fails before the data set is read.
    perturbation = _parse_perturbation(attack, epsilon, options.steps, noise, corruption)
    evaluator = options.build_evaluator([perturbation] if perturbation else [])
    if isinstance(tuning, Finetuning):
        from handful.training.finetuning import evaluate_finetuned

        result = evaluate_finetuned(evaluator, tuning, perturbation)
    elif classifier:
        from handful.classifier.episodic import evaluate_classifier

        result = evaluate_classifier(evaluator, head, perturbation)
    else:
        result = evaluator.run(head, perturbation)
    if options.as_json:
        print_result(json.dumps(result.as_dict()))
        return
    print_result(f"Accuracy: {result.formatted_accuracy} %")
    if perturbation:
        name = f"pgd-{perturbation.steps}" if perturbation.kind == "pgd" else perturbation.kind
        print_result(
            f"Queries under {name}, {perturbation.strength_name} {perturbation.formatted_strength}: "
            f"clean accuracy {result.clean_accuracy:.2f} %, mean displacement {result.displacement:.3f}"
        )
    print_result(*result.format_settings())


def _parse_perturbation(
    attack: str | None, epsilon: str | None, steps: int, noise: str | None, corruption: str | None
) -> "Perturbation | None":
    from handful.evaluation.conditions import ATTACKS, Perturbation

    if sum(option is not None for option in (attack, noise, corruption)) > 1:
        raise HandfulError("Choose one of --attack, --noise and --corruption.")
    if attack is not None or epsilon is not None:
        if attack not in ATTACKS:
            raise HandfulError(f"Choose an --attack from {', '.join(ATTACKS)}, got {attack or 'none'}.")
        return Perturbation(attack, parse_number(epsilon or "8/255"), steps)
    if corruption is not None:
        kind, colon, strength = corruption.partition(":")
        if not colon:
            raise HandfulError(f"--corruption takes a kind and a strength, as in blur:1.5, got '{kind}'.")
        return Perturbation(kind, parse_number(strength))
    return None if noise is None else Perturbation("noise", parse_number(noise))
