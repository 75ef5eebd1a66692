import inspect

import pytest
from stable_baselines3.common import buffers as sb3_buffers
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from sb3_qext import DQN, NStepReplayBuffer, PrioritizedReplayBuffer
from sb3_qext.agents.core.settings import Settings
from sb3_qext.networks.config import NETWORK_OPTIONS
from tests.agents.test_rollout import CustomPolicy, UserReplayBuffer
from tests.tasks import Counter, make_corridor, reload_model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"gamma": 1.5}, "`gamma` must be a number from 0 to 1"),
        ({"learning_rate": "1e-3"}, "`learning_rate` must be"),
        ({"learning_rate": float("nan")}, "`learning_rate` must be"),
        ({"n_steps": 0}, "at least 1"),
        ({"n_steps": 2.5}, "an integer"),
        ({"tau": -0.1}, "from 0 to 1"),
        ({"double": "false"}, "True or False"),
        ({"prioritized": "ranked"}, "'rank'"),
        ({"distribution": "c51"}, "'categorical'"),
        ({"train_freq": (1, "epoch")}, "'episode'"),
        ({"train_freq": 0}, "positive"),
        ({"policy_kwargs": {"net_arch": {"qf": [8]}}}, "list of layer widths"),
        ({"policy": CustomPolicy, "env": make_corridor(first_action=5)}, "counts actions from 0"),
        ({"v_min": 0}, "both `v_min` and `v_max`"),
        ({"v_min": 1, "v_max": 1}, "below `v_max`"),
        ({"policy_kwargs": {"dueling": True}}, "move it out of `policy_kwargs`"),
        ({"distribution": "quantile", "n_quantiles": 3, "policy_kwargs": {"n_quantiles": 4}}, "only one"),
        ({"n_steps": 3, "replay_buffer_class": UserReplayBuffer}, "NStepReplayBuffer"),
        ({"n_steps": 3, "replay_buffer_class": sb3_buffers.NStepReplayBuffer}, "sb3_qext.NStepReplayBuffer"),
        ({"prioritized": True, "replay_buffer_class": UserReplayBuffer}, "PrioritizedReplayBuffer"),
        ({"replay_buffer_kwargs": {"gamma": 0.5}}, "set `gamma`"),
        ({"n_steps": 3, "replay_buffer_kwargs": {"n_steps": 2}}, "set `n_steps`"),
        ({"prioritized": "rank", "replay_buffer_kwargs": {"by_rank": False}}, "set `prioritized`"),
        ({"policy": CustomPolicy, "dueling": True}, "QPolicy"),
        ({"env": "Pendulum-v1"}, "Discrete, MultiDiscrete or MultiBinary"),
        ({"env": make_vec_env(Counter, 2), "train_freq": (1, "episode")}, "one env"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_constructor_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        DQN(**{"policy": "MlpPolicy", "env": Counter(), "buffer_size": 10} | arguments)


def test_keyword_arguments_have_rule_and_docstring():
    parameters = inspect.signature(DQN).parameters.values()
    names = {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}
    assert names <= {*Settings.__annotations__, *NETWORK_OPTIONS}
    assert [name for name in names if f":param {name}:" not in DQN.__doc__] == []


@pytest.mark.parametrize("buffer_class", [None, NStepReplayBuffer, PrioritizedReplayBuffer, sb3_buffers.ReplayBuffer])
def test_buffer_class_receives_n_steps_and_gamma(buffer_class):
    model = DQN("MlpPolicy", Counter(), n_steps=3, gamma=0.9, replay_buffer_class=buffer_class).learn(104)
    assert model.replay_buffer.sample(200).discounts.min().item() == pytest.approx(0.9**3)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"prioritized": True}, (False, 0.6, 0.4)),
        ({"prioritized": "rank"}, (True, 0.7, 0.5)),
        ({"prioritized": True, "prioritized_alpha": 0, "prioritized_beta": 1}, (False, 0, 1)),
        ({"replay_buffer_class": PrioritizedReplayBuffer, "replay_buffer_kwargs": {"alpha": 0.3}}, (False, 0.3, 0.4)),
    ],
)
def test_prioritized_buffer_receives_alpha_and_beta(arguments, expected):
    buffer = DQN("MlpPolicy", Counter(), **arguments).replay_buffer
    assert (buffer.by_rank, buffer.alpha, buffer.beta) == expected


def test_learn_rejects_changed_n_steps():
    model = DQN("MlpPolicy", Counter())
    model.n_steps = 3
    with pytest.raises(ValueError, match="`n_steps` cannot change"):
        model.learn(1)


def test_learn_rejects_frame_stack_outside_vec_normalize():
    with pytest.raises(ValueError, match="outermost"):
        DQN("MlpPolicy", VecFrameStack(VecNormalize(make_vec_env(Counter)), 2)).learn(1)


def test_learn_without_env_raises():
    with pytest.raises(ValueError, match="set_env"):
        reload_model(DQN("MlpPolicy", Counter())).learn(1)
