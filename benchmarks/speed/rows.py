"""The benchmark rows. The first workload of a row is the one that the ratios refer to."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import replay
import tianshou_agents
import torch as th
from measurement import WorkloadFunction
from workloads import (
    CONSTANT_EXPLORATION,
    prepare_full_buffer_training,
    prepare_prediction,
    prepare_save_and_load,
    prepare_script,
    prepare_script_sweep,
    prepare_sweep,
    prepare_training,
)


class Row(NamedTuple):
    title: str
    unit_count: int
    """The size of one round."""
    workloads: dict[str, Callable[[], WorkloadFunction]]
    unit: str = "steps"
    core_count: int = 1
    round_count: int = 5
    busy_core_count: int = 0


def make_training_workload(agent: str = "stable_baselines3.DQN", **settings) -> Callable[[], WorkloadFunction]:
    return partial(prepare_training, agent, **CONSTANT_EXPLORATION | settings)


def make_backend_workloads(agent: str = "DQN", **settings) -> dict[str, Callable[[], WorkloadFunction]]:
    compile_modes = {"compiled": True, "no compiler": False}
    return {
        name: make_training_workload(f"sb3_qext.{agent}", compile=mode, **settings)
        for name, mode in compile_modes.items()
    }


def make_sb3_comparison(**settings) -> dict[str, Callable[[], WorkloadFunction]]:
    return {"SB3": make_training_workload(**settings)} | make_backend_workloads(**settings)


def make_library_workloads(
    prepare: Callable[..., WorkloadFunction], **settings
) -> dict[str, Callable[[], WorkloadFunction]]:
    libraries = {"SB3": "stable_baselines3", "sb3_qext": "sb3_qext"}
    return {name: partial(prepare, f"{library}.DQN", **settings) for name, library in libraries.items()}


def make_net_arch(*widths: int) -> dict:
    return {"policy_kwargs": {"net_arch": list(widths)}}


def make_replay_row(batch_size: int, batch_count: int) -> Row:
    workloads = {
        "cpprb": partial(replay.prepare_cpprb, batch_size),
        "sb3_qext": partial(replay.prepare_sb3_qext, batch_size),
    }
    workloads["sb3_qext, by rank"] = partial(replay.prepare_sb3_qext, batch_size, by_rank=True)
    return Row(
        f"prioritized sample and update, a million items, batch {batch_size}",
        batch_count,
        workloads,
        "batches",
        round_count=9,
    )


def make_buffer_size_workloads(**settings) -> dict[str, Callable[[], WorkloadFunction]]:
    prepare = partial(prepare_full_buffer_training, compile=False, **CONSTANT_EXPLORATION, **settings)
    return {f"{size:,}": partial(prepare, size) for size in (10_000, 10_000_000)}


def make_uncompiled_workload(agent: str = "DQN", **settings) -> Callable[[], WorkloadFunction]:
    return make_backend_workloads(agent, **settings)["no compiler"]


def make_eager_comparison(**settings) -> dict[str, Callable[[], WorkloadFunction]]:
    eager_workload = make_training_workload("sb3_qext.DQN", compile="eager", **settings)
    return {"eager": eager_workload, "no compiler": make_uncompiled_workload(**settings)}


def make_pendulum_workload(agent: str, **settings) -> Callable[[], WorkloadFunction]:
    settings |= {"task": "Pendulum-v1", "learning_starts": 100, "warmup_steps": 120, "compile": False}
    return partial(prepare_training, f"sb3_qext.{agent}", **settings)


ZOO_CARTPOLE_SETTINGS = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "target_update_interval": 10,
}
ZOO_CARTPOLE_SETTINGS |= {"train_freq": 256, "gradient_steps": 128, **make_net_arch(256, 256)}
RAINBOW = {"double": True, "dueling": True, "n_steps": 3, "prioritized": True, "noisy": True}
RAINBOW |= {"distribution": "categorical", "v_min": 0, "v_max": 150}
PONG = {"task": "Pong", "policy": "CnnPolicy", "buffer_size": 20_000, "warmup_steps": 120}
IMAGES = {"task": "grid", "policy": "CnnPolicy", "buffer_size": 20_000, "warmup_steps": 120}
PONG_WORKLOADS = make_sb3_comparison(**PONG) | {
    "on SB3's env": make_uncompiled_workload(**PONG | {"task": "Pong behind SB3's wrappers"})
}
if th.ops.mkldnn._is_mkldnn_bf16_supported():
    PONG_WORKLOADS["bfloat16"] = make_backend_workloads(precision="bfloat16", **PONG)["compiled"]
SCRIPTS = {"SB3": partial(prepare_script, "stable_baselines3"), "sb3_qext": partial(prepare_script, "sb3_qext")}
SWEEPS = {"SB3": partial(prepare_script_sweep, 24), "sb3_qext": partial(prepare_sweep, 24)}

ROWS = {
    "cartpole": Row(
        "SB3's default DQN on CartPole",
        3000,
        make_sb3_comparison()
        | {"SBX": make_training_workload("sbx.DQN", target_update_interval=10_000, **make_net_arch(64, 64))},
        round_count=9,
    ),
    "zoo": Row(
        "the RL Zoo's CartPole settings",
        1024,
        make_sb3_comparison(**ZOO_CARTPOLE_SETTINGS)
        | {"SBX": make_training_workload("sbx.DQN", **ZOO_CARTPOLE_SETTINGS)},
    ),
    "qrdqn": Row(
        "QR-DQN, 200 quantiles",
        300,
        {"sb3-contrib": make_training_workload("sb3_contrib.QRDQN")} | make_backend_workloads("QRDQN"),
    ),
    "double": Row(
        "Double DQN",
        1500,
        {"Tianshou": partial(tianshou_agents.prepare_training, False)} | make_backend_workloads("DoubleDQN"),
    ),
    "rainbow": Row(
        "Rainbow's six components, 64x64",
        1000,
        {"Tianshou": partial(tianshou_agents.prepare_training, True)} | make_backend_workloads(**RAINBOW),
    ),
    "pong": Row("Pong, Nature network", 120, PONG_WORKLOADS),
    "pong-2": Row("Pong, Nature network", 120, make_sb3_comparison(**PONG), core_count=2),
    "replay-32": make_replay_row(32, 3000),
    "replay-256": make_replay_row(256, 1000),
    "predict": Row(
        "predict on one observation", 5000, make_library_workloads(prepare_prediction), "calls", round_count=9
    ),
    "16-envs": Row("16 envs, one update per 4 transitions", 3200, make_sb3_comparison(n_envs=16, gradient_steps=16)),
    "16-envs-default": Row("16 envs, one update per 64 transitions", 16_000, make_sb3_comparison(n_envs=16)),
    "dict": Row("Dict observations", 2000, make_sb3_comparison(task="dict", policy="MultiInputPolicy")),
    "extractor": Row("a custom features extractor", 2000, make_sb3_comparison(extractor="ResidualExtractor")),
    "sweep": Row("24 jobs of 10,000 steps, start-up included", 10_000, SWEEPS, "", core_count=2, round_count=1),
    "short": Row("import, construction and learn(2_000)", 2000, SCRIPTS, "", round_count=3),
    "long": Row("import, construction and learn(200_000), cold cache", 200_000, SCRIPTS, "", round_count=1),
    "contended": Row("default DQN with a busy process", 1500, make_sb3_comparison(), core_count=2, busy_core_count=1),
    "contended-pong": Row("Pong with a busy process", 80, make_sb3_comparison(**PONG), core_count=2, busy_core_count=1),
    "save": Row("save and load", 20, make_library_workloads(prepare_save_and_load), "calls"),
    "buffer-size": Row("default DQN with a full buffer", 5000, make_buffer_size_workloads()),
    "buffer-size-prioritized": Row(
        "with 3 steps and priorities", 5000, make_buffer_size_workloads(prioritized=True, n_steps=3)
    ),
    "wide": Row(
        "200 features, 30 actions, 400x300, batch 100",
        400,
        make_sb3_comparison(task="wide", batch_size=100, **make_net_arch(400, 300)),
    ),
    "deep": Row(
        "Acrobot, five layers of 32, batch 16, an update per step",
        600,
        make_sb3_comparison(task="Acrobot-v1", batch_size=16, train_freq=1, **make_net_arch(*[32] * 5)),
    ),
    "images": Row(
        "48x48 color images, Nature network",
        240,
        {"SB3": make_training_workload(**IMAGES)}
        | make_backend_workloads(pad_images=False, **IMAGES)
        | {"padded": make_uncompiled_workload(**IMAGES)},
    ),
    "box": Row(
        "Pendulum, each agent with its own defaults, no compiler",
        100,
        {
            "SAC": partial(prepare_training, "stable_baselines3.SAC", task="Pendulum-v1", warmup_steps=120),
            "NAF": make_pendulum_workload("NAF"),
        }
        | {
            name: make_pendulum_workload("ContinuousDQN", maximizer=name)
            for name in ("random", "cem", "gradient", "cma")
        },
        round_count=3,
    ),
    "eager": Row("default DQN by backend", 3000, make_eager_comparison()),
    "eager-rainbow": Row("Rainbow's six components by backend", 1000, make_eager_comparison(**RAINBOW)),
    "eager-pong": Row("Pong, with and without the allocator setting", 120, make_eager_comparison(**PONG)),
    "eager-contended": Row(
        "Pong with a busy process, with and without spin-waiting",
        80,
        make_eager_comparison(**PONG),
        core_count=2,
        busy_core_count=1,
    ),
    "options": Row(
        "the cost of an option, no compiler",
        2000,
        {
            "DQN": make_uncompiled_workload(),
            "masks": make_uncompiled_workload(task="masked"),
            "priorities": make_uncompiled_workload(prioritized=True),
            "rank priorities": make_uncompiled_workload(prioritized="rank"),
            "IQN": make_uncompiled_workload("IQN"),
        },
    ),
}
