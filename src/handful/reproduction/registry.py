"""The tables by name."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from handful._utils import filesystem
from handful._utils.file_kinds import TABLE_JSON, TABLE_MARKDOWN
from handful._utils.torch_state import use_ieee_float32
from handful.errors import HandfulError, format_suggestion
from handful.reproduction import anrot, flat_episodes, flat_imprinting
from handful.reproduction.reconstruction import build_reconstruction_table
from handful.reproduction.study import Study, Table

# The function that builds each table, and the paper's data set for it.
TABLES: dict[str, tuple[Callable[[Study, str], Table], str]] = {
    "anrot-2": (anrot.build_accuracy_table, "cifar-fs"),
    "anrot-3": (anrot.build_accuracy_table, "fc100"),
    "anrot-4": (anrot.build_accuracy_table, "mini-imagenet"),
    "anrot-5": (anrot.build_accuracy_table, "tiered-imagenet"),
    "anrot-6": (anrot.build_sweep_table, "mini-imagenet"),
    "anrot-7": (build_reconstruction_table, "mini-imagenet"),
    "anrot-8": (anrot.build_ablation_table, "mini-imagenet"),
    "anrot-9": (anrot.build_ablation_table, "fc100"),
    "anrot-10": (anrot.build_ablation_table, "cifar-fs"),
    "anrot-11": (anrot.build_ablation_table, "tiered-imagenet"),
    "anrot-12": (anrot.build_cost_table, ""),
    "flat-1": (partial(flat_imprinting.build_setting_table, setting="all"), "cub"),
    "flat-2": (partial(flat_imprinting.build_setting_table, setting="novel"), "cub"),
    "flat-3": (partial(flat_imprinting.build_setting_table, setting="transfer"), "cub"),
    "flat-4": (flat_episodes.build_episode_table, "mini-imagenet"),
    "flat-5": (flat_episodes.build_cross_dataset_table, "mini-imagenet"),
    "flat-figure-4": (flat_imprinting.build_curve_table, "cub"),
    "flat-gain": (flat_episodes.build_warp_gain_table, "cifar-fs"),
}


@use_ieee_float32()
def reproduce_table(name: str, study: Study) -> Table:
    """Build the table, and write it to the study's output directory."""
    if name not in TABLES:
        raise HandfulError(
            f"There is no table '{name}'.{format_suggestion(name, TABLES)} Tables: {', '.join(TABLES)}."
        )
    build_table, paper_data = TABLES[name]
    filesystem.check_writable(study.output_directory / f"{name}.md", TABLE_MARKDOWN)
    filesystem.check_writable(study.output_directory / f"{name}.json", TABLE_JSON)
    table = build_table(study.with_default_data(paper_data), paper_data)
    table = replace(table, title=f"{name}: {table.title}")
    table.save(study.output_directory, name)
    return table
