import pytest
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from sb3_qext.envs.step_hooks import call_on_sub_envs, guard_steps, suspend_step_guards
from tests.agents.test_masks import RingEnv, make_ring_env


def count_patched_steps(env):
    return ("step" in vars(env)) + (count_patched_steps(env.env) if hasattr(env, "env") else 0)


@pytest.mark.parametrize("vectorize", [DummyVecEnv, lambda env_fns: SubprocVecEnv(env_fns, "fork")])
def test_guard_steps_reports_masks_and_restores_sub_envs(vectorize):
    def step_and_get_info():
        return env.step((env.reset() + 1) % 3)[3][0]

    env = vectorize([lambda: Monitor(make_ring_env())])
    with guard_steps(env):
        assert step_and_get_info()["action_masks"].sum() == 2
    assert call_on_sub_envs(env, count_patched_steps) == [0]
    with guard_steps(env, report_masks=False):
        assert "action_masks" not in step_and_get_info()
    env.close()


def test_guard_steps_restores_assigned_step_after_exception():
    sub_env = RingEnv()
    sub_env.step = assigned_step = lambda action: (0, [7], True, False, {})
    with pytest.raises(KeyboardInterrupt), guard_steps(DummyVecEnv([lambda: sub_env])):
        assert sub_env.step(0)[1] == 7
        raise KeyboardInterrupt
    assert sub_env.step is assigned_step


def test_suspend_step_guards_removes_guards_temporarily():
    sub_env = make_ring_env()
    with guard_steps(DummyVecEnv([lambda: sub_env])):
        with suspend_step_guards(sub_env):
            assert count_patched_steps(sub_env) == 0
        assert "action_masks" in sub_env.step((sub_env.reset()[0] + 1) % 3)[4]
