import shutil
from pathlib import Path

import pytest
from gymnasium import spaces
from torch.testing import assert_close

from examples.advantage_learning import AdvantageDQN
from examples.particles import ParticleDQN
from sb3_qext import load_results
from sb3_qext.experiments.cli import run_command
from sb3_qext.learning.update import Update
from tests.agents.test_action_spaces import make_choice_reward_env
from tests.agents.test_analytic_values import FAST_TRAINING_OPTIONS, assert_values
from tests.backends.cases import SMALL_SETTINGS
from tests.experiments.conftest import hydra_caches, project_directory  # noqa: F401  (fixtures)
from tests.tasks import Corridor, flatten_weights, make_corridor

ROOT = Path(__file__).parents[1]
ALL_OPTIONS = {"double": True, "dueling": True, "noisy": True, "prioritized": True, "munchausen": True, "n_steps": 2}


@pytest.mark.parametrize("options", [{}, {"distribution": "categorical", "double": True, "dueling": True}], ids=str)
def test_advantage_learning_doubles_action_gaps(options):
    q_star = Corridor().compute_fixed_point()
    model = AdvantageDQN("MlpPolicy", make_corridor(), **FAST_TRAINING_OPTIONS | options).learn(1200)
    assert_values(model, 2 * q_star - q_star.max(axis=1, keepdims=True), 0.03)


def test_particle_distribution_converges_to_optimal_values():
    assert_values(
        ParticleDQN("MlpPolicy", make_corridor(), **FAST_TRAINING_OPTIONS).learn(1200),
        Corridor().compute_fixed_point(),
        0.03,
    )


class CombinedDQN(AdvantageDQN, ParticleDQN):
    pass


@pytest.mark.slow
def test_examples_compile_with_all_options_masks_and_branching(monkeypatch):
    def make_model(compile):
        env = make_choice_reward_env(spaces.MultiDiscrete([2, 3]), sum)
        env.action_masks = lambda: [1, 1, 1, 0, 1]
        policy_kwargs = {"net_arch": [8], "optimizer_class": "torch.optim.SGD"}
        return CombinedDQN(
            "MlpPolicy",
            env,
            1e-3,
            **SMALL_SETTINGS,
            **ALL_OPTIONS,
            branching=True,
            policy_kwargs=policy_kwargs,
            compile=compile,
        )

    eager = make_model(False).learn(60)
    compiled = make_model(True).learn(60, callback=lambda *_: monkeypatch.setattr(Update, "forward", None) or True)
    assert_close(flatten_weights(compiled.policy), flatten_weights(eager.policy), rtol=1e-4, atol=1e-4)


def test_documented_sweep_runs_outside_the_repository():
    shutil.copytree(ROOT / "examples", Path.cwd(), dirs_exist_ok=True)
    short_run = ["seed=0", "total_timesteps=40", "recipe.learning_starts=20", "log_every=20", "eval.final_episodes=2"]
    sweep_overrides = ["experiment=advantage", "output_dir=out", "hydra/launcher=basic", "eval.episodes=1"]
    run_command(["train", "--config-dir", "conf", *sweep_overrides, *short_run])
    results = load_results("out")
    assert len(set(results["variant"])) == 3
    progress_files = list(Path("out").glob("*advantage_dqn*/progress.csv"))
    assert ["train/action_gap" in file.read_text() for file in progress_files] == [True, True]


@pytest.mark.parametrize(
    "name", ["advantage_learning.py", "particles.py", "conf/algo/advantage_dqn.yaml", "conf/experiment/advantage.yaml"]
)
def test_manual_contains_example_file(name):
    text = (ROOT / "examples" / name).read_text(encoding="utf-8")
    code = text.split("\n\n", 1)[1] if name.endswith(".py") else text
    assert code in (ROOT / "docs/extending.md").read_text(encoding="utf-8")
