"""Each function prepares a workload and returns the function to time. Imports are local: they count as start-up."""

import copy
import os
import pkgutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

from measurement import WorkloadFunction

# Exploration is at its final rate throughout, so that every round is the same work.
CONSTANT_EXPLORATION = {"exploration_initial_eps": 0.05, "exploration_final_eps": 0.05, "seed": 0}


def build_model(agent: str, task: str = "CartPole-v1", n_envs: int = 1, policy: str = "MlpPolicy", **settings):
    import tasks

    settings = copy.deepcopy(settings)
    if "extractor" in settings:
        settings["policy_kwargs"] = {"features_extractor_class": getattr(tasks, settings.pop("extractor"))}
    return pkgutil.resolve_name(agent)(policy, tasks.make_env(task, agent.partition(".")[0], n_envs), **settings)


def prepare_training(agent: str, warmup_steps: int = 256, **settings) -> WorkloadFunction:
    # The start of a long run, so that the agent prepares for one.
    model = build_model(agent, **settings)
    model.learn(1_000_000, lambda *_: model.num_timesteps <= warmup_steps)

    def run_workload(n_steps: int) -> int:
        initial_count = model._n_updates
        model.learn(n_steps, reset_num_timesteps=False)
        return model._n_updates - initial_count

    return run_workload


def prepare_full_buffer_training(size: int, **settings) -> WorkloadFunction:
    """Fills the buffer with copies of the first transitions, since collecting them would take an hour."""
    import numpy as np

    model = build_model("sb3_qext.DQN", buffer_size=size, **settings).learn(1000)
    state = model.replay_buffer.state_dict()
    for arrays in (state["columns"], state["storage"]):
        arrays.update({name: np.resize(rows, (size, *rows.shape[1:])) for name, rows in arrays.items()})
    state["layout"]["full"] = True
    state["priorities"] = np.random.default_rng(0).random(size)
    model.replay_buffer.load_state_dict(state)
    model.learn(5000, reset_num_timesteps=False)
    return lambda n_steps: -model._n_updates + model.learn(n_steps, reset_num_timesteps=False)._n_updates


def prepare_prediction(agent: str, **settings) -> WorkloadFunction:
    model = build_model(agent, **settings)
    observation = model.observation_space.sample()
    observation = observation if isinstance(observation, dict) else observation.clip(-100, 255)

    def run_workload(call_count: int) -> int:
        for _ in range(call_count):
            model.predict(observation, deterministic=True)
        return 0

    run_workload(10)
    return run_workload


def prepare_save_and_load(agent: str, **settings) -> WorkloadFunction:
    model, directory = build_model(agent, **settings).learn(256), tempfile.TemporaryDirectory()

    def run_workload(call_count: int) -> int:
        for _ in range(call_count):
            model.save(f"{directory.name}/model.zip")
            type(model).load(f"{directory.name}/model.zip")
        return 0

    run_workload(1)
    return run_workload


SCRIPT = """
from {library} import DQN
model = DQN("MlpPolicy", "CartPole-v1", seed={seed}).learn({n_steps})
{epilogue}
print(model._n_updates)
"""


def _run_script(library: str, n_steps: int, seed: int = 0, epilogue: str = "", **environment: str) -> int:
    script = SCRIPT.format(library=library, n_steps=n_steps, seed=seed, epilogue=epilogue)
    return int(subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment))


def prepare_script(library: str) -> WorkloadFunction:
    """Times a complete Python process. A new temporary directory empties Inductor's caches."""

    def run_workload(n_steps: int) -> int:
        with tempfile.TemporaryDirectory() as cache_directory:
            return _run_script(library, n_steps, TMPDIR=cache_directory, TORCHINDUCTOR_CACHE_DIR=cache_directory)

    return run_workload


def prepare_script_sweep(job_count: int) -> WorkloadFunction:
    """One SB3 script for each job, as many at a time as there are cores, on one thread each."""

    def run_workload(n_steps: int) -> int:
        with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

            def run_job(seed: int) -> int:
                save = f"model.save('{directory}/{seed}.zip')"
                return _run_script("stable_baselines3", n_steps, seed, save, OMP_NUM_THREADS="1")

            return sum(pool.map(run_job, range(job_count)))

    return run_workload


def prepare_sweep(job_count: int) -> WorkloadFunction:
    """`sb3-qext train -m` with SB3's default settings. Like the scripts, it evaluates nothing."""

    def run_workload(n_steps: int) -> int:
        import json
        from pathlib import Path

        with tempfile.TemporaryDirectory() as directory:
            overrides = [f"seed=range({job_count})", f"total_timesteps={n_steps}", f"output_dir={directory}/sweep"]
            overrides += ["algo=dqn", "env=cartpole", "recipe=sb3", "eval.episodes=0", "wandb.mode=disabled"]
            cache_variables = {"TMPDIR": directory, "TORCHINDUCTOR_CACHE_DIR": directory}
            command = [sys.executable, "-m", "sb3_qext", "train", "-m", *overrides]
            subprocess.run(command, check=True, capture_output=True, env=os.environ | cache_variables)
            records = Path(directory).glob("sweep/*/run.json")
            return sum(json.loads(record.read_text())["results"]["update_count"] for record in records)

    return run_workload
