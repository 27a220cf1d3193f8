import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from handful import HandfulError
from handful.training.recipe import Finetuning, Optimiser, Recipe, Stage, dump_config
from handful.training.recipe_files import list_recipe_names, load_recipe, parse_recipe


def test_paper_recipe_has_published_settings():
    recipe = load_recipe("anrot-paper")
    stage = recipe.stages["episodes"]
    assert (recipe.steps, recipe.optimizer.learning_rate, stage.epsilon, stage.noise_std) == (
        80_000,
        0.001,
        0.05,
        0.05,
    )
    assert [stage.losses[name] for name in ("density", "hellinger", "reconstruction")] == [1, 0.5, 1]
    assert stage.views == ["clean", "noisy", "attacked"]
    assert load_recipe("hela-vfa").stages["episodes"].views == ["clean"]


def test_file_extends_recipe_and_overrides_apply_last(tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        '\ufeffextends = "anrot-paper"\n[stages.episodes]\nway = 7\nshot = 2', "utf-8"
    )
    overrides = ["stages.episodes.way=9", "stages.episodes.epsilon=8/255", "network.backbone=conv4"]
    recipe = load_recipe(
        path, [*overrides, "stages.episodes.views=[clean,noisy]", "stages.episodes.losses.prior=0"]
    )
    stage = recipe.stages["episodes"]
    assert (stage.way, stage.shot, stage.epsilon, stage.views) == (9, 2, 8 / 255, ["clean", "noisy"])
    assert (recipe.network.backbone, recipe.network.gaussian) == ("conv4", True)
    assert list(stage.loss_weights) == ["density", "hellinger", "reconstruction"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer.rate=1", "unknown key 'optimizer'. Did you mean 'optimiser'"),
        ("stages.episodes.epsilom=1", "'stages.episodes.epsilom'. Did you mean 'epsilon'"),
        ("stages.episode.way=3", "no stage 'episode'"),
        ("stages.episodes.way=2.5", "stages.episodes.way must be an integer, got 2.5"),
        ("stages.episodes.epsilon=8", "as in 8/255"),
        ("optimiser.rate=nan", "optimiser.rate must be a finite number, got nan"),
        ("network.attention=yes", "true or false"),
        ("optimiser.name=lion", "optimiser.name must be 'adamw', 'sgd' or 'muon', got 'lion'"),
        ("optimiser.rate=0", "optimiser.rate must be greater than 0, got 0"),
        ("optimiser.learning_rate=1", "unknown key 'optimiser.learning_rate'"),
        ("optimiser.rate=fast", "optimiser.rate: 'fast' is not a number"),
        ("stages.episodes.turned=2", "turned must be less than or equal to 1, got 2"),
        ("stages.episodes.shot=true", "shot must be an integer, got True"),
        ("stages.episodes.losses.prior=-1", "losses.prior must be greater than or equal to 0, got -1"),
        ("stages.episodes.warps.shif=0.1", "'stages.episodes.warps.shif'. Did you mean 'shift'"),
        ("stages.episodes.warps.shift=0.5", "under stages.episodes.warps: shift must be"),
        ("finetune.optimiser.x=1", "Keys there: name, rate, weight_decay"),
        ("finetune.x=1", "Keys there: steps, epochs"),
        ("network=3", "must be a table"),
        ("steps", "key=value"),
    ],
)
def test_invalid_override_is_named_in_error(override, message):
    with pytest.raises(HandfulError, match=message):
        load_recipe("anrot", [override])


def test_unknown_name_and_cyclic_extends_raise(tmp_path):
    (tmp_path / "a.toml").write_text('extends = "a.toml"')
    with pytest.raises(HandfulError, match="extends itself"):
        load_recipe(tmp_path / "a.toml")
    with pytest.raises(HandfulError, match="Did you mean 'protonet'"):
        load_recipe("protonets")


@given(st.lists(st.floats(0.01, 9), min_size=1, max_size=4), st.integers(1, 500))
def test_stages_cover_every_step_once(fractions, steps):
    recipe = Recipe(
        stages={str(index): Stage({"classes": 1}, fraction) for index, fraction in enumerate(fractions)}
    )
    ranges = list(recipe.compute_stage_ranges(steps).values())
    assert [step for step_range in ranges for step in step_range] == list(range(steps))
    assert len(ranges[-1]) >= 1
    assert all(
        abs(len(step_range) - steps * fraction / sum(fractions)) <= 1.5
        for step_range, fraction in zip(ranges, fractions, strict=True)
    )


def test_override_values_equal_override_strings(tmp_path):
    values = {"stages.episodes.epsilon": 8 / 255, "network.attention": False, "network.start": tmp_path}
    strings = ["stages.episodes.epsilon=8/255", "network.attention=false", f"network.start={tmp_path}"]
    assert load_recipe("anrot", values) == load_recipe("anrot", strings) != load_recipe("anrot")


@pytest.mark.parametrize("name", list_recipe_names())
def test_stored_recipe_parses_to_equal_recipe(name):
    recipe = load_recipe(name)
    assert parse_recipe(json.loads(json.dumps(dump_config(recipe)))) == replace(recipe, finetune=Finetuning())


def test_finetuning_accepts_and_reports_released_keywords():
    config = Finetuning(batch=4, optimiser=Optimiser(rate=0.5, new_layers=2))
    assert config.build_recipe(32).optimizer == Optimiser(learning_rate=0.5, lr_multiplier=2)
    assert dump_config(config)["optimiser"]["rate"] == 0.5
    with pytest.raises(HandfulError, match="got 0 and 16"):
        Finetuning(steps=0)
