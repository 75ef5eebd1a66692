"""The callback that logs, evaluates and saves while an agent trains."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from sb3_qext.envs.seeds import get_curve_seeds, get_final_seeds
from sb3_qext.experiments.config.class_defaults import get_family
from sb3_qext.experiments.config.settings import Settings
from sb3_qext.experiments.run.environments import find_reference_scores, find_reward_threshold
from sb3_qext.experiments.run.evaluation import Evaluator
from sb3_qext.experiments.run.factories import JobComponents
from sb3_qext.experiments.run.progress import ProgressWriter
from sb3_qext.experiments.run.video import VideoRecorder
from sb3_qext.experiments.storage.run_directory import STEP_COLUMN, RunDirectory
from sb3_qext.experiments.storage.signatures import create_signature
from sb3_qext.files import replace_file_atomically

_VIDEO_KEY = "eval/video"
_COUNTER_NAMES = ("_best_return", "_paused_ns", "_next_evaluation", "_next_row", "_next_video")

type PruningPredicate = Callable[[int, float], bool]
"""Receives the step and the mean return of an evaluation. True stops the run."""


class RunPrunedError(Exception):
    """Unwinds ``learn`` without the final evaluation when the `PruningPredicate` returns True."""


class RunRecorder(BaseCallback):
    """Logs a row of metrics every ``log_every`` steps and evaluates every ``eval.every`` steps.

    After training, ``results`` contains the run's summary.

    :param verbose: 1 prints each point of the learning curve.
    """

    def __init__(
        self,
        settings: Settings,
        directory: RunDirectory,
        components: JobComponents,
        should_prune: PruningPredicate | None = None,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        self.results: dict[str, Any] = {}
        self.progress = ProgressWriter(directory.progress_file)
        self._settings = settings
        self._directory = directory
        self._evaluator, self._video_recorder = components.evaluator, components.video_recorder
        self._bias_probe = components.evaluator.bias_probe if components.evaluator else None
        self._should_prune = should_prune
        self._best_files = directory.get_model_file(best=True), directory.get_statistics_file(best=True)
        self._best_return = -math.inf
        self._paused_ns = 0
        self._next_evaluation = 0
        self._next_row = 0
        self._next_video = settings.eval.video_every

    def state_dict(self) -> dict[str, Any]:
        """Return the counters, and the content of the files that training overwrites."""
        return {
            "counters": {name: getattr(self, name) for name in _COUNTER_NAMES},
            "bias_probe": self._bias_probe and self._bias_probe.state_dict(),
            "rows": self.progress.rows,
            "best": {file.name: file.read_bytes() for file in self._best_files if file.exists()},
            "signatures": self._directory.read_record().signatures,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Revert the files that were written after the checkpoint."""
        for name, value in state.get("counters", {}).items():
            if name in _COUNTER_NAMES:
                setattr(self, name, value)
        if self._bias_probe and state.get("bias_probe"):
            self._bias_probe.load_state_dict(state["bias_probe"])
        self.progress.restore_rows(state["rows"])
        for file in self._best_files:
            if file.name in state["best"]:
                with replace_file_atomically(file) as temporary_file:
                    temporary_file.write_bytes(state["best"][file.name])
        self._directory.add_signatures(state.get("signatures", {}))

    def iterate_rows(self) -> Iterator[tuple[int, dict[str, object]]]:
        """Yield each logged step with its metrics and its video."""
        for row in self.progress.rows:
            if isinstance(step := row.get(STEP_COLUMN), int):
                video_file = self._directory.get_video_file(step)
                yield step, {**row, _VIDEO_KEY: video_file} if video_file.exists() else {**row}

    def _on_training_start(self) -> None:
        self._reference_scores = find_reference_scores(self.training_env)
        if self.model.num_timesteps == 0:
            self._log_row()

    def _on_step(self) -> bool:
        if self.num_timesteps >= self._settings.total_timesteps:
            # The last row is logged after the last update. SB3 would exceed the budget to complete a rollout.
            model = self.model
            return not isinstance(model, OnPolicyAlgorithm) or self.num_timesteps % (model.n_steps * model.n_envs) == 0
        if self.num_timesteps >= self._next_row and getattr(self.model, "verdict", None) is None:
            self._log_row()
        return True

    def _on_training_end(self) -> None:
        self._log_row(is_last=True)
        # The checkpoints, which contain a copy of the rows, are removed next.
        self.progress.flush_to_disk()
        self.results = {
            "timesteps": self.model.num_timesteps,
            "update_count": self.model._n_updates,
            "train_seconds": self._get_train_seconds(),
            "compiled": getattr(self.model, "compiled", False),
        }
        if get_family(type(self.model)) == "fitted":
            self.results |= {"step_unit": "iteration", "verdict": getattr(self.model, "verdict", None)}
        if (reward_threshold := find_reward_threshold(self.training_env)) is not None:
            self.results["reward_threshold"] = reward_threshold
        with self._pause_timer():
            self._save_model(best=False)
            if self._evaluator is None:
                self.results |= {"scored_on": "training", "final_return": self._compute_training_return()}
            else:
                self.results |= self._run_final_evaluation(self._evaluator)
        if self._reference_scores is not None and self.results["final_return"] is not None:
            self.results["reference_scores"] = self._reference_scores._asdict()
            self.results["final_human_normalized"] = self._reference_scores.normalize(self.results["final_return"])
        self.results["eval_seconds"] = self._paused_ns / 1e9

    def _log_row(self, *, is_last: bool = False) -> None:
        step, mean_return = self.model.num_timesteps, None
        self._next_row = _get_next_multiple(self._settings.log_every, after=step)
        if self._evaluator is not None:
            if is_last or step >= self._next_evaluation:
                with self._pause_timer():
                    mean_return = self._evaluate_policy(self._evaluator)
                self._next_evaluation = _get_next_multiple(self._settings.eval.every, after=step)
            self._next_row = min(self._next_row, self._next_evaluation)
        if self._video_recorder is not None:
            if is_last or step >= self._next_video:
                with self._pause_timer():
                    self._record_video(self._video_recorder)
            self._next_row = min(self._next_row, self._next_video)
        if self._reference_scores is not None and (training_return := self._compute_training_return()) is not None:
            self.logger.record("rollout/human_normalized", self._reference_scores.normalize(training_return))
        self.logger.record("time/train_seconds", self._get_train_seconds())
        self.model.dump_logs()
        if self._should_prune is not None and mean_return is not None and not is_last:
            with self._pause_timer():
                if self._should_prune(step, mean_return):
                    raise RunPrunedError

    def _evaluate_policy(self, evaluator: Evaluator) -> float:
        episodes = evaluator.run_episodes(get_curve_seeds(self._settings.eval.episodes))
        returns = [episode.total_reward for episode in episodes]
        mean_return = fmean(returns)
        self.logger.record("eval/mean_reward", mean_return)
        self.logger.record("eval/std_reward", pstdev(returns))
        self.logger.record("eval/mean_ep_length", fmean(episode.length for episode in episodes))
        line = f"step {self.model.num_timesteps:>11,}   return {mean_return:10.2f}"
        if self._reference_scores is not None:
            normalized_return = self._reference_scores.normalize(mean_return)
            self.logger.record("eval/human_normalized", normalized_return)
            line += f"   human-normalized {normalized_return:6.2f}"
        if self._bias_probe is not None:
            self._bias_probe.record(self.model)
        if mean_return > self._best_return:
            self._best_return = mean_return
            self._save_model(best=True)
        if self.verbose:
            print(line, flush=True)
        return mean_return

    def _record_video(self, video_recorder: VideoRecorder) -> None:
        step = self.model.num_timesteps
        video_file = self._directory.get_video_file(step)
        video_recorder.record_episode(get_curve_seeds(1)[0], video_file)
        self.logger.record(_VIDEO_KEY, video_file, exclude=("stdout", "log", "json", "csv", "tensorboard"))
        self._next_video = _get_next_multiple(self._settings.eval.video_every, after=step)

    def _run_final_evaluation(self, evaluator: Evaluator) -> dict[str, object]:
        episodes = evaluator.run_episodes(get_final_seeds(self._settings.eval.final_episodes))
        returns = [episode.total_reward for episode in episodes]
        return {
            "scored_on": "evaluation",
            "final_return": fmean(returns),
            "final_episode_returns": returns,
            "final_episodes_cut_short": sum(episode.reached_step_limit for episode in episodes),
            "best_return": self._best_return,
        }

    def _compute_training_return(self) -> float | None:
        returns = [float(episode["r"]) for episode in self.model.ep_info_buffer or ()]
        return fmean(returns) if returns else None

    def _save_model(self, *, best: bool) -> None:
        save_functions: dict[Path, Callable[[str], None]] = {self._directory.get_model_file(best=best): self.model.save}
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            save_functions[self._directory.get_statistics_file(best=best)] = normalizer.save
        signatures = {}
        for file, save in save_functions.items():
            # Checkpoints contain the best model, so only the final one needs `fsync`.
            with replace_file_atomically(file, durable=not best) as temporary_file:
                save(str(temporary_file))
                signatures[file.name] = create_signature(temporary_file.read_bytes())
        self._directory.add_signatures(signatures)

    def _get_train_seconds(self) -> float:
        return (time.time_ns() - self.model.start_time) / 1e9

    @contextmanager
    def _pause_timer(self) -> Iterator[None]:
        """Shift the model's ``start_time``, so that SB3's ``time/fps`` excludes the pause as well."""
        start_ns = time.time_ns()
        yield
        pause_ns = time.time_ns() - start_ns
        self.model.start_time += pause_ns
        self._paused_ns += pause_ns


def _get_next_multiple(interval: int, *, after: int) -> int:
    return (after // interval + 1) * interval
