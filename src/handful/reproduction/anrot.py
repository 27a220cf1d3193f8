"""ANROT-HELANet's tables of accuracy (2 to 6, and 8 to 11) and of costs (12)."""

from itertools import product

import torch
from torch.utils.flop_counter import FlopCounterMode

from handful._utils.torch_state import fork_random_state
from handful.encoders.factory import create_encoder
from handful.evaluation.conditions import Perturbation
from handful.perturbations.corruptions import CORRUPTIONS
from handful.reproduction.study import PUBLISHED, Row, Study, Table, Variant

_PAPER = PUBLISHED["anrot"]
_PGD = Perturbation("pgd", 8 / 255)
_ABLATION_STRENGTH = 0.15
_SIMILARITY_LOSS_WEIGHTS = {"Hellinger": {}, "KL": {"hellinger": 0, "kl": 0.5}, "neither": {"hellinger": 0}}
_COST_IMAGE_SIZE, _COST_BATCH_SIZE = 84, 16


def build_accuracy_table(study: Study, paper_data: str) -> Table:
    names = ["protonet", "hela-vfa", "anrot-paper", "anrot"]
    runs = study.train_variants([Variant(name, name) for name in names])
    test_set = study.open_split("test", runs[0].encoder.spec.size)
    rows = [
        {"Recipe": name} | study.score_shots(run, test_set, _PAPER["accuracy"][paper_data].get(name))
        for name, run in zip(names, runs, strict=True)
    ]
    note = "The paper quotes ProtoNet from other work, with the wide ResNet-12."
    return Table("Accuracy", rows, [*_build_notes(study, paper_data, has_attacks=False), note])


def build_sweep_table(study: Study, paper_data: str) -> Table:
    recipe_names = {"Robust training": "anrot-paper", "Without": "hela-vfa"}
    runs = study.train_variants([Variant(name, name) for name in recipe_names.values()], equal_steps=True)
    test_set = study.open_split("test", runs[0].encoder.spec.size)

    def build_row(perturbation: Perturbation | None, level: int | None = None) -> Row:
        row: Row = {
            "Queries": f"{perturbation.kind} {perturbation.formatted_strength}" if perturbation else "clean"
        }
        for (label, name), run in zip(recipe_names.items(), runs, strict=True):
            published = None
            if perturbation and level is not None:
                published = _PAPER["sweep"][name][perturbation.kind][level]
            row |= {label: study.compute_score(run, test_set, 5, perturbation), f"{label}: paper": published}
        return row

    rows = [build_row(None), build_row(_PGD)] + [
        build_row(Perturbation(kind, strength), level)
        for kind in ("fgsm", "noise")
        for level, strength in enumerate(CORRUPTIONS["noise"].strengths)
    ]
    budgets = [f"{label}: {run.format_budget()}." for label, run in zip(recipe_names, runs, strict=True)]
    return Table("5-shot accuracy against epsilon and sigma", rows, _build_notes(study, paper_data) + budgets)


def build_ablation_table(study: Study, paper_data: str) -> Table:
    ablations = list(product(_SIMILARITY_LOSS_WEIGHTS, (True, False)))
    variants = [
        Variant(
            "anrot-paper" + f"-{loss.lower()}" * (loss != "Hellinger") + "-no-attention" * (not attention),
            "anrot-paper",
            {"stages.episodes.losses": _SIMILARITY_LOSS_WEIGHTS[loss], "network.attention": attention},
        )
        for loss, attention in ablations
    ]
    runs = study.train_variants(variants, equal_steps=True)
    test_set, rows = study.open_split("test", runs[0].encoder.spec.size), []
    for (loss, attention), run, published in zip(
        ablations, runs, _PAPER["ablations"][paper_data], strict=True
    ):
        row: Row = {"Similarity loss": loss, "Attention": "yes" if attention else "no"}
        row |= study.score_shots(run, test_set, published)
        for kind in ("noise", "fgsm"):
            perturbation = Perturbation(kind, _ABLATION_STRENGTH)
            row[f"5-shot, {kind} {_ABLATION_STRENGTH:g}"] = study.compute_score(
                run, test_set, 5, perturbation
            )
        rows.append(row)
    note = (
        "At 0.15 the paper's section 5.4 loses 10.2% to noise and 28.9% to FGSM with attention, "
        "and 18.4% and 35.2% without."
    )
    return Table("Ablations", rows, [*_build_notes(study, paper_data), note])


@fork_random_state()
def build_cost_table(study: Study, paper_data: str) -> Table:
    rows: list[Row] = []
    for label, published in (_PAPER["costs"] | {"resnet12": [None, None]}).items():
        name, _, attention = label.partition(" with ")
        with torch.device("meta"):
            encoder = create_encoder(name, _COST_IMAGE_SIZE, [], bool(attention)).encoder
            with FlopCounterMode(display=False) as counter:
                encoder(torch.empty(_COST_BATCH_SIZE, 3, _COST_IMAGE_SIZE, _COST_IMAGE_SIZE))
        rows.append(
            {
                "Backbone": label,
                "Parameters": sum(parameter.numel() for parameter in encoder.parameters()),
                "Parameters: paper": published[0],
                "GFLOP": round(counter.get_total_flops() / 1e9, 2),
                "GFLOP: paper": published[1],
            }
        )
    note = (
        f"Ours: {_COST_BATCH_SIZE} images of {_COST_IMAGE_SIZE} pixels, two operations for each multiply-add "
        "in a convolution or linear layer. The paper does not state its input. Nothing is trained."
    )
    return Table("Parameters and operations", rows, [note])


def _build_notes(study: Study, paper_data: str, has_attacks: bool = True) -> list[str]:
    return [
        *study.describe_setup(paper_data, _PAPER["budget"]),
        study.describe_episodes(has_attacks),
        "Our splits are the official ones and our attacks are white-box. Those of the authors' code are not.",
    ]
