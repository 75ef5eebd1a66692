"""Finishes the rollout that a callback stopped early, so that updates come at the same steps as without the stop."""

from collections.abc import Callable
from contextlib import ExitStack

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv


def continue_partial_rollout(
    model: OffPolicyAlgorithm, progress: dict[str, int], on_start: Callable[[], None], cleanup: ExitStack
) -> None:
    """Make the next ``collect_rollouts`` collect only what ``progress`` lacks.

    :param progress: The ``timesteps`` and ``episodes`` that the rollout had collected.
    :param on_start: Replaces the callbacks' ``on_rollout_start``, which the stopped run has called for this rollout.
    """

    def collect_remainder(
        env: VecEnv, callback: BaseCallback, train_freq: TrainFreq, *args: object, **kwargs: object
    ) -> RolloutReturn:
        del model.collect_rollouts
        on_start()
        counts_steps = train_freq.unit == TrainFrequencyUnit.STEP
        collected = progress["timesteps"] // env.num_envs if counts_steps else progress["episodes"]
        vars(callback)["on_rollout_start"] = lambda: vars(callback).pop("on_rollout_start")
        remainder = train_freq._replace(frequency=train_freq.frequency - collected)
        timesteps, episodes, continues = model.collect_rollouts(env, callback, remainder, *args, **kwargs)  # type: ignore[arg-type]
        return RolloutReturn(timesteps + progress["timesteps"], episodes + progress["episodes"], continues)

    vars(model)["collect_rollouts"] = collect_remainder
    cleanup.callback(vars(model).pop, "collect_rollouts", None)
