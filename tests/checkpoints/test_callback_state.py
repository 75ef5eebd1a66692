"""State that a callback keeps outside of its own plain attributes is restored, or rejected by name."""

import dataclasses
import datetime
import itertools
import queue
import random
import threading
from collections import defaultdict
from types import SimpleNamespace

import pandas as pd
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from sb3_qext import CheckpointError, ResumeCallback
from tests.checkpoints.helpers import (
    SimulatedCrashError,
    StepCallback,
    get_parameter_bytes,
    make_short_run_dqn,
    run_until_crash,
)
from tests.tasks import Counter


class DiscountCallback(BaseCallback):
    def __init__(self, source, advance):
        super().__init__()
        self.source, self.advance = source, advance

    def _on_step(self):
        self.model.gamma = 1 - 1 / (2 + self.advance(self.source))
        return True


class NamedCounter:
    def __init__(self, name="easy"):
        self.name, self.count, self.lock = name, 0, threading.Lock()


@dataclasses.dataclass(slots=True)
class SlotsCounter:
    count: int = 0


def increment_count(counter):
    counter.count += 1
    return counter.count


def append_counter(counters):
    counters.append(SlotsCounter())
    return sum(map(increment_count, counters))


def make_function_callback():
    call_count, totals = 0, {"steps": 0}

    def update_discount(local_variables, _):
        nonlocal call_count
        call_count += 1
        totals["steps"] += call_count
        local_variables["self"].gamma = 1 - 1 / (2 + totals["steps"])
        return True

    return ConvertCallback(update_discount)


def make_callback_with_class_attribute():
    class CountingCallback(BaseCallback):
        call_count = 0

        def _on_step(self):
            type(self).call_count += 1
            self.model.gamma = 1 - 1 / (2 + self.call_count)
            return True

    return CountingCallback()


def append_row(tables):
    tables[0] = pd.concat([tables[0], pd.DataFrame({"label": ["a"], "time": [pd.Timestamp(2020, 1, 1)]})])
    return len(tables[0]) + tables[0]["time"].dt.day.sum()


def advance_date(dates):
    dates["today"] += datetime.timedelta(1)
    return dates["today"].day


def increment_entry(groups):
    groups.setdefault("counts", defaultdict(int))[len(groups["counts"]) % 5] += 1
    return sum(groups["counts"].values())


def make_callback_with_shared_list():
    history = []
    return DiscountCallback(history, lambda source: source.append(1) or len(history))


@pytest.mark.parametrize(
    "make_callback",
    [
        make_function_callback,
        make_callback_with_shared_list,
        make_callback_with_class_attribute,
        lambda: DiscountCallback(queue.Queue(), lambda items: items.put(0) or items.qsize()),
        lambda: DiscountCallback([None], append_row),
        lambda: DiscountCallback({"today": datetime.date(2020, 1, 1)}, advance_date),
        lambda: DiscountCallback({}, increment_entry),
        lambda: DiscountCallback(NamedCounter(), increment_count),
        lambda: DiscountCallback(SlotsCounter(), increment_count),
        lambda: DiscountCallback(
            SimpleNamespace(inner=[NamedCounter()]), lambda outer: increment_count(outer.inner[0])
        ),
        lambda: DiscountCallback([], append_counter),
        lambda: DiscountCallback(random.Random(0), lambda generator: generator.random()),
        lambda: DiscountCallback(th.Generator().manual_seed(0), lambda source: th.rand(1, generator=source).item()),
        lambda: DiscountCallback(iter(range(100)), next),
    ],
)
def test_callback_state_is_restored_over_two_resumes(make_callback, tmp_path):
    for crash_step in (10, 18):
        with pytest.raises(SimulatedCrashError):
            make_short_run_dqn().learn(24, [ResumeCallback(tmp_path, 8), make_callback(), StepCallback(crash_step)])
    resumed = make_short_run_dqn().learn(24, [callback := ResumeCallback(tmp_path), make_callback()])
    expected = make_short_run_dqn().learn(24, make_callback())
    assert callback.resumed_at == 16
    assert (resumed.gamma, get_parameter_bytes(resumed)) == (expected.gamma, get_parameter_bytes(expected))


def test_unchanged_helper_setting_keeps_the_new_value(tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, DiscountCallback(NamedCounter("first"), increment_count))
    counter = NamedCounter("second")
    make_short_run_dqn().learn(24, [DiscountCallback(counter, increment_count), ResumeCallback(tmp_path)])
    assert (counter.name, counter.count) == ("second", 24)


@pytest.mark.parametrize(
    "make_iterator", [itertools.count, lambda: (index for index in range(100)), lambda: map(abs, range(100))]
)
def test_unserializable_iterator_is_rejected_by_name(make_iterator, tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, DiscountCallback(make_iterator(), next))
    with pytest.raises(CheckpointError, match=r"`DiscountCallback 1\.source`"):
        make_short_run_dqn().learn(24, [DiscountCallback(make_iterator(), next), ResumeCallback(tmp_path)])
    callbacks = [DiscountCallback(make_iterator(), next), ResumeCallback(tmp_path, allow_changes=["source"])]
    assert make_short_run_dqn().learn(24, callbacks).num_timesteps == 24


class DeclaredCallback(BaseCallback):
    def __init__(self):
        super().__init__()
        self.declared_steps, self.undeclared_steps = [], []

    def state_dict(self):
        return {"steps": self.declared_steps}

    def load_state_dict(self, state):
        self.declared_steps.clear()
        self.declared_steps.extend(state["steps"])

    def _on_step(self):
        self.declared_steps.append(self.n_calls)
        self.undeclared_steps.append(self.n_calls)
        return True


def test_callback_with_state_dict_restores_only_declared_state(tmp_path):
    run_until_crash(make_short_run_dqn(), tmp_path, DeclaredCallback())
    make_short_run_dqn().learn(24, [ResumeCallback(tmp_path), callback := DeclaredCallback()])
    assert (callback.declared_steps, callback.undeclared_steps) == (list(range(1, 25)), list(range(17, 25)))


class FileLoggingCallback(BaseCallback):
    def __init__(self, directory, api_key):
        super().__init__()
        self.directory, self.api_key, self.request = directory, api_key, {"api_key": api_key, "count": 0}

    def _on_training_start(self):
        self.destination = str(self.directory / "steps.txt")
        self.file = open(self.destination, "w")  # noqa: SIM115, PTH123

    def _on_step(self):
        self.request["count"] += 1
        print(self.num_timesteps, file=self.file, flush=True)
        return True


def test_files_paths_and_secrets_of_a_callback_keep_the_new_values(tmp_path_factory):
    directory, first_output, second_output = (tmp_path_factory.mktemp(name) for name in ("run", "first", "second"))
    run_until_crash(make_short_run_dqn(), directory, first := FileLoggingCallback(first_output, "first-key"))
    assert b"first-key" not in b"".join(file.read_bytes() for file in directory.glob("*.ckpt"))
    second = FileLoggingCallback(second_output, "second-key")
    make_short_run_dqn().learn(24, [ResumeCallback(directory), second])
    first.file.close(), second.file.close()
    assert second.request == {"api_key": "second-key", "count": 24}
    assert second.destination == str(second_output / "steps.txt")
    assert (second_output / "steps.txt").read_text().split() == list(map(str, range(17, 25)))


class CurriculumEnv(Counter):
    def __init__(self, curriculum):
        super().__init__()
        self.curriculum = curriculum

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.curriculum.count, *rest


def test_object_shared_by_env_and_callback_stays_shared(tmp_path):
    run_until_crash(
        make_short_run_dqn(CurriculumEnv(first := SlotsCounter())), tmp_path, DiscountCallback(first, increment_count)
    )
    model = make_short_run_dqn(CurriculumEnv(second := SlotsCounter()))
    model.learn(24, [DiscountCallback(second, increment_count), ResumeCallback(tmp_path)])
    assert model.replay_buffer.rewards[:24, 0].tolist() == list(range(24))
