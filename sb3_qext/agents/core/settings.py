"""The valid values of each constructor argument."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Annotated

import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import Schedule, TrainFreq, TrainFrequencyUnit

from sb3_qext.checks import (
    COUNT,
    FINITE,
    FLAG,
    FRACTION,
    NON_NEGATIVE,
    NONE,
    POSITIVE,
    Rule,
    make_choice_rule,
    make_integer_rule,
    make_number_rule,
)
from sb3_qext.learning.backend_selection import CompileMode

NON_SETTING_ARGUMENTS = frozenset(
    {"policy", "env", "dataset", "observation_space", "action_space"}
    | {"device", "verbose", "tensorboard_log", "_init_setup_model"}
)
AUTO_SETTINGS = ("learning_rate", "buffer_size", "batch_size", "target_update_interval", "normalize_observations")
"""The settings for which ``"auto"`` stands for a value that each family of agents selects."""


class Settings:
    """The type and the rule of each setting. The agents document them, and `NetworkConfig` checks its own fields."""

    seed: Annotated[int | None, make_integer_rule(0) | NONE]
    learning_rate: Annotated[float | Schedule, NON_NEGATIVE | Rule("a schedule", callable)]
    final_learning_rate: Annotated[float | None, NON_NEGATIVE | NONE]
    learning_rate_steps: Annotated[int | None, COUNT | NONE]
    buffer_size: Annotated[int, COUNT]
    learning_starts: Annotated[int, NON_NEGATIVE]
    batch_size: Annotated[int, COUNT]
    tau: Annotated[float, FRACTION]
    gamma: Annotated[float, FRACTION]
    gradient_steps: Annotated[int, make_integer_rule(-1)]
    gradient_steps_per_env: Annotated[bool, FLAG]
    optimize_memory_usage: Annotated[bool, FLAG]
    n_steps: Annotated[int, COUNT]
    target_update_interval: Annotated[
        int, make_number_rule("an integer of at least 1", lambda n: n >= 1 and n.is_integer())
    ]
    target_update_unit: Annotated[str, make_choice_rule("step", "update")]
    exploration_fraction: Annotated[float, NON_NEGATIVE]
    exploration_steps: Annotated[int | None, COUNT | NONE]
    exploration_initial_eps: Annotated[float, FRACTION]
    exploration_final_eps: Annotated[float, FRACTION]
    epsilon_greedy: Annotated[bool | str, make_choice_rule("auto", True, False)]
    max_grad_norm: Annotated[float | None, POSITIVE | make_choice_rule(float("inf"), None)]
    double: Annotated[bool, FLAG]
    dueling: Annotated[bool, FLAG]
    noisy: Annotated[bool, FLAG]
    noise_sigma: Annotated[float, NON_NEGATIVE]
    noise_interval: Annotated[int, COUNT]
    munchausen: Annotated[bool, FLAG]
    munchausen_alpha: Annotated[float, FRACTION]
    munchausen_temperature: Annotated[float, POSITIVE]
    munchausen_clip: Annotated[float, make_number_rule("a number of at most 0", lambda clip: clip <= 0)]
    prioritized: Annotated[bool | str, make_choice_rule(False, True, "rank")]
    prioritized_alpha: Annotated[float | None, FRACTION | NONE]
    prioritized_beta: Annotated[float | None, FRACTION | NONE]
    prioritized_beta_steps: Annotated[int | None, COUNT | NONE]
    distribution: Annotated[str, make_choice_rule("scalar", "categorical", "quantile", "implicit")]
    loss: Annotated[str, make_choice_rule("huber", "squared")]
    huber_delta: Annotated[float, POSITIVE]
    n_atoms: Annotated[int, make_integer_rule(2)]
    v_min: Annotated[float | None, FINITE | NONE]
    v_max: Annotated[float | None, FINITE | NONE]
    n_quantiles: Annotated[int | None, COUNT | NONE]
    layer_norm: Annotated[bool, FLAG]
    normalize_observations: Annotated[bool | str, make_choice_rule(False, True, "all")]
    normalize_rewards: Annotated[bool, FLAG]
    maximizer: Annotated[str, make_choice_rule("cem", "cma", "gradient", "random", "quadratic")]
    maximizer_kwargs: Annotated[dict[str, int] | None, Rule("a dict", lambda value: isinstance(value, dict)) | NONE]
    clipped_double: Annotated[bool, FLAG]
    lagged_update_interval: Annotated[int, COUNT]
    exploration_noise: Annotated[float, NON_NEGATIVE]
    branching: Annotated[bool | str, make_choice_rule("auto", True, False)]
    use_masking: Annotated[bool, FLAG]
    action_mask_key: Annotated[str | None, Rule("a string", lambda key: isinstance(key, str)) | NONE]
    pad_images: Annotated[bool | str, make_choice_rule("auto", True, False)]
    policy_preset: Annotated[str | None, make_choice_rule("rainbow", "qrdqn", None)]
    augment: Annotated[bool, FLAG]
    precision: Annotated[str, make_choice_rule("float32", "bfloat16")]
    compile: Annotated[CompileMode, make_choice_rule("auto", True, False, "eager")]


RULES: dict[str, Rule] = {name: hint.__metadata__[0] for name, hint in Settings.__annotations__.items()}


def check_settings(settings: Mapping[str, object], class_rules: Mapping[str, Rule]) -> None:
    """Check each entry of ``settings`` that has a rule in ``class_rules`` or `Settings`."""
    for name, rule in {**RULES, **class_rules}.items():
        if name in settings:
            rule.check(name, settings[name])


def warn_of_slow_precision(precision: str, device: th.device) -> None:
    if precision == "bfloat16" and device.type == "cpu" and not th.ops.mkldnn._is_mkldnn_bf16_supported():
        warnings.warn(
            'This CPU has no bfloat16 instructions, so `precision="bfloat16"` is many times slower than "float32".',
            stacklevel=2,
        )


def parse_train_freq(value: object, env_count: int) -> TrainFreq:
    """Accept what SB3 does, and the lists that YAML has in place of tuples."""
    if not isinstance(value, TrainFreq):
        pair = tuple(value) if isinstance(value, Sequence) and not isinstance(value, str) else (value, "step")
        if len(pair) != 2 or not COUNT.accepts(pair[0]) or pair[1] not in ("step", "episode"):
            raise ValueError(
                "`train_freq` must be a positive integer, or a pair such as (4, 'step') or (1, 'episode'), "
                f"not {value!r}."
            )
        value = TrainFreq(int(pair[0]), TrainFrequencyUnit(pair[1]))
    if value.unit == TrainFrequencyUnit.EPISODE and env_count > 1:
        raise ValueError(f"`train_freq` in episodes needs one env, got {env_count}: specify it in steps.")
    return value


def check_observation_space(space: spaces.Space) -> None:
    fix = "wrap the env in `FlattenObservation`"
    for subspace in space.values() if isinstance(space, spaces.Dict) else [space]:
        if not isinstance(subspace, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            raise ValueError(f"Observations in {subspace} are not supported: {fix}.")
        if isinstance(subspace, spaces.Box) and not subspace.shape:
            raise ValueError(f"Observations in {subspace} need an axis: {fix}.")
        if isinstance(subspace, spaces.Discrete | spaces.MultiDiscrete) and subspace.start.any():
            raise ValueError(f"Observations in {subspace} must start at 0: {fix}.")
