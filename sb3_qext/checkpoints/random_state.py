"""The state of the global random generators, which dropout, SB3's action noise and some envs use."""

import random

import numpy as np
import torch as th

from sb3_qext.agents.serialization.decoder import make_random_state
from sb3_qext.tensors import StateDict


def get_global_random_state() -> StateDict:
    cuda_states = th.cuda.get_rng_state_all() if th.cuda.is_initialized() else []
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": th.get_rng_state().numpy(),
        "cuda": [state.numpy() for state in cuda_states],
    }


def set_global_random_state(state: StateDict) -> None:
    random.setstate(state["python"])
    np.random.set_state(make_random_state(state["numpy"]).get_state(legacy=False))
    th.set_rng_state(th.from_numpy(state["torch"]))
    th.cuda.set_rng_state_all(map(th.from_numpy, state["cuda"][: th.cuda.device_count()]))
