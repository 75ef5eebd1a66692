"""The process's resident memory over a long run, once its buffer of 10,000 transitions is full.

python benchmarks/memory_growth.py
"""

import psutil

from sb3_qext import DQN

STEPS_BY_COMPILE = {True: 400_000, False: 100_000}

if __name__ == "__main__":
    for compile, n_steps in STEPS_BY_COMPILE.items():
        model = DQN(
            "MlpPolicy", "CartPole-v1", buffer_size=10_000, prioritized=True, n_steps=3, compile=compile, seed=0
        )
        megabytes = []

        def record_memory(*_, model=model, megabytes=megabytes, interval=n_steps // 5):
            if model.num_timesteps % interval == 0:
                megabytes.append(f"{psutil.Process().memory_info().rss / 1e6:.1f}")
            return True

        model.learn(n_steps, record_memory)
        print(f"compile={compile}, MB after each fifth of {n_steps:,} steps:", *megabytes)
