import pytest

from sb3_qext import DQN, TabularQLearning
from sb3_qext.agents.serialization.assigned_schedules import find_assigned_schedules
from tests.checkpoints.helpers import make_small_dqn


def test_assigned_schedules_are_saved_and_loaded(tmp_path):
    model = make_small_dqn()
    model.lr_schedule, model.exploration_schedule = (lambda _: 0.01), (lambda _: 0.25)
    model.save(tmp_path / "first")
    DQN.load(tmp_path / "first").save(tmp_path / "second")
    loaded = DQN.load(tmp_path / "second", model.env).learn(30)
    assert (loaded.policy.optimizer.param_groups[0]["lr"], loaded.exploration_rate) == (0.01, 0.25)
    overridden = DQN.load(tmp_path / "second", learning_rate=0.5)
    assert (overridden.lr_schedule(1), overridden.exploration_schedule(1)) == (0.5, 0.25)


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: make_small_dqn(final_learning_rate=0.0),
        lambda: make_small_dqn(learning_rate=lambda _: 0.1, noisy=True),
        lambda: TabularQLearning("TabularPolicy", "FrozenLake-v1"),
        lambda: TabularQLearning("TabularPolicy", "FrozenLake-v1", learning_rate="visits"),
    ],
)
def test_schedules_built_from_settings_are_not_saved(make_model):
    assert find_assigned_schedules(make_model().learn(30)) == {}
