"""A changed setting is rejected by name in each form in which an env or a schedule can hold it."""

import dataclasses
import uuid
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

from sb3_qext import CheckpointError, ResumeCallback
from tests.checkpoints.helpers import make_short_run_dqn, run_until_crash
from tests.tasks import Counter


@dataclasses.dataclass(slots=True)
class SlotsConfig:
    cost: float = 0.0
    weights: list = dataclasses.field(default_factory=lambda: [1, 2])
    identifier: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)


class ConfiguredEnv(Counter):
    def __init__(self, mapping=None, namespace=None, config=None, log_dir="", **kwargs):
        super().__init__()
        self.mapping_cost = (mapping or {}).get("cost", 1)
        self.keyword_cost = kwargs.get("cost", 1)
        self.namespace_cost = namespace.env.cost if namespace else 0
        self.config = config if config is not None else SlotsConfig()
        self.log_dir, self.history = log_dir, []
        self.destination = f"{log_dir}/episodes.csv"
        self.start = np.random.default_rng().uniform(*(0, 1))

    def step(self, action):
        self.history.append(self.config is None)
        return super().step(action)


class DynamicEnv(Counter):
    def __init__(self, **kwargs):
        super().__init__()
        for name, value in kwargs.items():
            setattr(self, name, value)


def compute_cost(argument):
    return 3 * argument


class ComputedCostEnv(Counter):
    def __init__(self, argument):
        super().__init__()
        self.cost = compute_cost(argument)
        self.offset = np.random.default_rng().random()


class Simulator:
    def __init__(self, cost):
        self.cost, self.step_count = cost, 0

    def advance(self):
        self.step_count += 1


class SimulatorEnv(Counter):
    def __init__(self, cost):
        super().__init__()
        self.simulator = Simulator(cost)

    def step(self, action):
        self.simulator.advance()
        return super().step(action)


def make_unique_name():
    return uuid.uuid4().hex


def assert_only_change_is_rejected(make_model, name, directory):
    run_until_crash(make_model(0.01), directory)
    with pytest.raises(CheckpointError, match=f"{name}`"):
        make_model(0.07).learn(24, ResumeCallback(directory))
    make_model(0.01).learn(24, callback := ResumeCallback(directory))
    assert callback.resumed_at == 16


@pytest.mark.parametrize(
    ("make_env", "name"),
    [
        (lambda cost: ConfiguredEnv(mapping={"cost": cost}), "mapping_cost"),
        (lambda cost: ConfiguredEnv(cost=cost, log_dir=make_unique_name()), "keyword_cost"),
        (lambda cost: ConfiguredEnv(namespace=Namespace(env=Namespace(cost=cost))), "namespace_cost"),
        (lambda cost: ConfiguredEnv(config=Namespace(cost=cost, run_name=make_unique_name())), "config"),
        (lambda cost: ConfiguredEnv(config=OmegaConf.create({"cost": cost, "unused": "???"})), "config"),
        (lambda cost: ConfiguredEnv(config=SlotsConfig(cost)), "config"),
        (lambda cost: ConfiguredEnv(config=SlotsConfig(weights=[cost])), "config"),
        (lambda cost: ConfiguredEnv(config=pd.DataFrame({"cost": [cost] * 50, "label": "a"})), "config"),
        (lambda cost: DynamicEnv(cost=cost), "cost"),
        (lambda cost: type("ClassCostEnv", (Counter,), {"cost": cost})(), "cost"),
        (ComputedCostEnv, "cost"),
        (SimulatorEnv, "simulator"),
    ],
)
def test_changed_env_setting_is_rejected(make_env, name, tmp_path):
    assert_only_change_is_rejected(
        lambda cost: make_short_run_dqn(make_env(cost), learning_starts=4, gradient_steps=0), name, tmp_path
    )


def test_new_log_directory_applies(tmp_path):
    run_until_crash(make_short_run_dqn(ConfiguredEnv(log_dir="first")), tmp_path)
    make_short_run_dqn(env := ConfiguredEnv(log_dir="second")).learn(24, ResumeCallback(tmp_path))
    assert env.log_dir == "second"


class ConfiguredSchedule:
    def __init__(self, config):
        self.rate = config.lr

    def __call__(self, progress):
        return self.rate * progress


class RateTable:
    def __init__(self, rate):
        self.rate = rate

    def get_rate(self):
        return self.rate


@pytest.mark.parametrize(
    ("make_config", "make_schedule"),
    [
        (lambda rate: Namespace(lr=rate), ConfiguredSchedule),
        (lambda rate: [rate], lambda rates: lambda progress: float(np.interp(progress, [0, 1], np.append(rates, 0)))),
        (
            lambda rate: OmegaConf.create({"train": {"lr": rate, "note": make_unique_name()}}),
            lambda config: lambda _: config.train.lr,
        ),
        (SlotsConfig, lambda config: lambda _: config.cost),
        (RateTable, lambda table: lambda _: table.get_rate()),
    ],
)
def test_changed_schedule_is_rejected(make_config, make_schedule, tmp_path):
    def make_model(rate):
        return make_short_run_dqn(learning_rate=make_schedule(make_config(rate)))

    assert_only_change_is_rejected(make_model, "learning_rate", tmp_path)
