from dataclasses import dataclass

import pytest

from sb3_qext import DQN
from sb3_qext.backends.fx_graph import FX_GRAPH
from sb3_qext.learning import backend_selection
from sb3_qext.learning.bootstrap import Greedy
from tests.backends.cases import SMALL_SETTINGS
from tests.tasks import Counter


def make_model(make_bootstrap, **options):
    agent_class = type("CustomDQN", (DQN,), {"make_bootstrap": make_bootstrap})
    return agent_class("MlpPolicy", Counter(), **SMALL_SETTINGS | options)


def bootstrap_from_maximum(online, target, distribution, batch):
    return batch.rewards, target(batch.next_observations).q_values().amax(dim=-1)


@dataclass(frozen=True)
class LoggingStrategy:
    logger: object

    def __call__(self, online, target, distribution, batch):
        self.logger.record("train/max_reward", batch.rewards.max())
        return Greedy()(online, target, distribution, batch)


def test_strategy_without_equality_raises():
    with pytest.raises(ValueError, match="use a dataclass"):
        make_model(lambda self: lambda *arguments: None).learn(24)


def test_returns_of_wrong_shape_raise():
    model = make_model(lambda self: bootstrap_from_maximum, distribution="quantile", n_quantiles=8)
    with pytest.raises(ValueError, match=r"returns must have the shape \[8, 8\].*got \[8\]"):
        model.learn(24)


@pytest.mark.parametrize("option", ["double", "munchausen"])
def test_ignored_option_raises(option):
    with pytest.raises(ValueError, match=f"`{option}=True` has no effect"):
        make_model(lambda self: Greedy(), **{option: True}).learn(24)
    model = make_model(lambda self: Greedy())
    with pytest.raises(ValueError, match=f"`{option}=True` has no effect"):
        model.learn(40, lambda *_: setattr(model, option, True) or True)


def test_option_passed_to_strategy_is_accepted():
    assert make_model(lambda self: Greedy(self.double), double=True).learn(24)._n_updates == 1


def test_strategy_that_calls_logger_runs_eagerly(monkeypatch):
    monkeypatch.setattr(backend_selection, "INDUCTOR", FX_GRAPH)
    monkeypatch.setattr(backend_selection, "MIN_PASSES_TO_COMPILE", 0)
    model = make_model(lambda self: LoggingStrategy(self.logger)).learn(24)
    assert "logger.record" in model._learner.backend_errors[FX_GRAPH]
    assert 1 <= model.logger.name_to_value["train/max_reward"] <= 24
