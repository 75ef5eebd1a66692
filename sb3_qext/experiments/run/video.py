"""Records videos of evaluation episodes."""

from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_qext.envs.global_generators import fork_global_generators
from sb3_qext.experiments.config.settings import EvalSettings
from sb3_qext.experiments.errors import UsageError
from sb3_qext.experiments.run.evaluation import EnvFactory, Episode, Evaluator
from sb3_qext.extras import format_install_hint


class VideoRecorder:
    """The constructor renders one frame, so that an env without images is rejected before training starts.

    :param make_env: Builds an env with ``render_mode="rgb_array"``.
    """

    def __init__(self, model: BaseAlgorithm, make_env: EnvFactory, settings: EvalSettings) -> None:
        if find_spec("imageio_ffmpeg") is None:
            raise UsageError(f"Videos need an encoder. {format_install_hint('imageio_ffmpeg')}")
        with fork_global_generators(seed=0):
            self._env = _FrameStreamer(make_env(for_scores=True))
            self._env.reset(seed=0)
            frame = self._env.render()
        if not isinstance(frame, np.ndarray) or frame.ndim != 3:
            raise UsageError('For a video, the env\'s `render` must return an image when `render_mode="rgb_array"`.')
        step_limit = min(settings.video_steps, settings.max_episode_steps)
        episode_settings = replace(settings, n_envs=1, bias_episodes=0, max_episode_steps=step_limit)
        self._evaluator = Evaluator(model, lambda for_scores: self._env, episode_settings)

    def record_episode(self, seed: int, path: Path) -> Episode:
        """Write an episode, or its first ``video_steps``, as an MP4 file."""
        import imageio

        path.parent.mkdir(parents=True, exist_ok=True)
        fps = self._env.metadata.get("render_fps", 30)
        # H.264 needs an even width and height. The default would resize the frames to a multiple of 16.
        with imageio.get_writer(path, fps=fps, macro_block_size=2, ffmpeg_log_level="error") as writer:
            self._env.write_frame = writer.append_data
            return self._evaluator.run_episodes([seed])[0]

    def close(self) -> None:
        self._evaluator.close()


class _FrameStreamer(gym.Wrapper):
    """Writes each frame immediately. Gymnasium's ``RecordVideo`` keeps all frames in memory."""

    write_frame: Callable[[Any], None]

    def step(self, action: object) -> Any:
        self.write_frame(self.env.render())
        return self.env.step(action)
