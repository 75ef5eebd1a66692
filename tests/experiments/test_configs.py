from contextlib import ExitStack
from dataclasses import asdict
from itertools import cycle, zip_longest

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import sb3_qext
from sb3_qext.experiments.run.factories import build_components
from tests.experiments.helpers import compose_config, compose_settings, list_choices, list_sweep_values

RAINBOW_OPTIONS = {"double", "dueling", "noisy", "prioritized", "distribution", "n_steps"}


def compose_variants(experiment):
    return {
        algo: asdict(compose_settings(f"experiment={experiment}", f"algo={algo}"))
        for algo in list_sweep_values(experiment, "algo")
    }


def diff_options(base, variant):
    """Return the options in which ``variant`` differs from ``base``, and assert that nothing else differs."""
    assert {**variant, "algo": None} == {**base, "algo": None}
    assert variant["algo"].keys() == base["algo"].keys()
    return {option: value for option, value in variant["algo"].items() if value != base["algo"][option]}


def test_rainbow_ablations_combined_equal_dqn():
    variants = compose_variants("rainbow_ablation")
    dqn, rainbow = variants.pop("dqn"), variants.pop("rainbow")
    removals = [diff_options(rainbow, variant) for variant in variants.values()]
    assert sorted(map(list, removals)) == [[option] for option in sorted(RAINBOW_OPTIONS)]
    for removal in removals:
        rainbow["algo"] |= removal
    assert rainbow == dqn


def test_dqn_additions_combined_equal_rainbow():
    variants = compose_variants("dqn_additions")
    dqn = variants.pop("dqn")
    additions = [diff_options(dqn, variant) for variant in variants.values()]
    assert sorted(map(list, additions)) == [[option] for option in sorted(RAINBOW_OPTIONS)]
    for addition in additions:
        dqn["algo"] |= addition
    assert dqn["algo"] == compose_config("algo=rainbow").algo


@pytest.mark.parametrize("experiment", ["rainbow_ablation", "dqn_additions"])
def test_experiments_default_to_five_seeds(experiment):
    assert list_sweep_values(experiment, "seed") == ["0", "1", "2", "3", "4"]


def test_demo_variants_differ_only_in_algo_options():
    first, *others = (variant for algo, variant in compose_variants("demo").items() if algo not in BASELINES)
    assert "compile" not in first["recipe"]
    assert all(diff_options(first, other) for other in others)


def test_recipe_function_matches_hydra_composition():
    with initialize_config_module("sb3_qext.conf"):
        for name in list_choices("recipe"):
            assert OmegaConf.to_container(compose(f"recipe/{name}"))["recipe"] == sb3_qext.recipe(name), name


BASELINES = {"sb3_dqn", "ppo", "maskable_ppo", "recurrent_ppo", "sac", "td3"}
BOX_ALGOS = ["continuous_dqn", "cem_dqn", "qt_opt", "naf"]
BOX_ENVS = ["pendulum", "mountaincar_continuous", "halfcheetah"]
# These choose their own env or recipe, which includes `atari100k` and `taxi`.
PRESET_ALGOS = ["der", "drq", "tabular", "double_tabular", "fitted_q"]
DISCRETE_ALGOS = sorted(set(list_choices("algo")) - {*BASELINES, *BOX_ALGOS, *PRESET_ALGOS})
DISCRETE_ENVS = sorted(set(list_choices("env")) - {*BOX_ENVS, "gym", "atari100k", "baird"})
# Pairing the algos with the envs covers every file with fewer compositions.
ALGO_ENV_PAIRS = [
    *zip(BOX_ALGOS, cycle(BOX_ENVS)),
    *zip_longest(DISCRETE_ALGOS, DISCRETE_ENVS, fillvalue="cartpole"),
    ("dqn", "baird"),
]


@pytest.mark.parametrize(
    "choice", [f"algo={name}" for name in PRESET_ALGOS] + [f"algo={algo} env={env}" for algo, env in ALGO_ENV_PAIRS]
)
def test_packaged_config_builds_base_class_with_options(choice):
    settings = compose_settings(*choice.split(), "eval.episodes=0", "eval.bias_episodes=0")
    with ExitStack() as cleanup:
        model, *_ = build_components(settings, cleanup)
    assert type(model).__name__ in ("DQN", "ContinuousDQN", "NAF", "TabularQLearning", "FittedQIteration")
    options = settings.algo.keys() - {"_target_"}
    if type(model) is sb3_qext.DQN:
        assert options == RAINBOW_OPTIONS | {"munchausen"}
    assert all(getattr(model, option) == settings.algo[option] for option in options)
