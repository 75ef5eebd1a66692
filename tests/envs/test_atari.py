import pickle
import sys

import numpy as np
import pytest
import stable_baselines3 as sb3
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_qext import AtariVecEnv, MinAtarEnv, human_normalized
from sb3_qext.envs.minatar import GAMES


def collect_steps(env, n_steps, seed=0):
    """Return the first env's observations, rewards, dones and infos under a random policy."""
    env.seed(seed)
    env.reset()
    generator = np.random.default_rng(0)
    steps = [env.step(generator.integers(env.action_space.n, size=env.num_envs)) for _ in range(n_steps)]
    return [np.array([step[field][0] for step in steps]) for field in range(4)]


def test_rewards_are_clipped_and_episode_info_covers_full_game():
    observations, rewards, dones, infos = collect_steps(AtariVecEnv("Qbert"), 400)
    raw_observations, raw_rewards, game_overs, _ = collect_steps(
        AtariVecEnv("Qbert", clip_rewards=False, life_signal=False), 400
    )
    end = game_overs.argmax()
    np.testing.assert_array_equal(observations, raw_observations)
    np.testing.assert_array_equal(rewards, np.sign(raw_rewards))
    assert raw_rewards.max() >= 25
    assert dones[: end + 1].sum() == 4
    assert ["episode" in info for info in infos] == game_overs.tolist()
    episode = infos[end]["episode"]
    assert (episode["r"], episode["l"]) == (raw_rewards[: end + 1].sum(), end + 1)
    assert episode["human_normalized"] == pytest.approx((episode["r"] - 163.9) / (13455 - 163.9))
    for step in np.flatnonzero(dones):
        assert not infos[step]["TimeLimit.truncated"]
        np.testing.assert_array_equal(infos[step]["terminal_observation"][:3], observations[step - 1][1:])
        assert observations[step][:3].any() != game_overs[step]


def test_max_frames_truncates_episode():
    _, _, dones, infos = collect_steps(AtariVecEnv("Pong", max_frames=40), 20)
    assert np.flatnonzero(dones).tolist() == [9, 19]
    assert infos[9]["TimeLimit.truncated"]


def test_protocols_randomize_by_noops_or_sticky_actions():
    def depends_on_seed(protocol, **changes):
        env = AtariVecEnv("Boxing", 1, protocol, **changes)
        return not np.array_equal(collect_steps(env, 15, seed=0)[0], collect_steps(env, 15, seed=1)[0])

    assert depends_on_seed("noop")
    assert not depends_on_seed("noop", max_noops=0)
    assert depends_on_seed("sticky")
    assert not depends_on_seed("sticky", sticky=0.0)
    assert collect_steps(AtariVecEnv("Breakout", 1, "sticky"), 100)[2].sum() == 0


def test_large_seed_determines_games_for_any_thread_count():
    first, second = (collect_steps(AtariVecEnv("Pong", 2, "sticky", threads=n), 30, seed=2**40)[0] for n in (1, 2))
    np.testing.assert_array_equal(first, second)


def test_render_shows_current_frame():
    import cv2

    env = AtariVecEnv("Boxing", 1, "sticky", max_noops=30, render_mode="rgb_array")
    frames = collect_steps(env, 60)[0][:, -1].astype(float)
    screen = cv2.resize(cv2.cvtColor(env.render(), cv2.COLOR_RGB2GRAY), (84, 84), interpolation=cv2.INTER_AREA)
    assert np.abs(frames - screen).mean(axis=(1, 2)).argmin() == 59


def test_sb3_dqn_and_evaluate_policy_score_full_games():
    env = AtariVecEnv("Breakout", 2, seed=0, screen_size=36, threads=1)
    model = sb3.DQN(
        "CnnPolicy",
        env,
        buffer_size=8,
        learning_starts=1000,
        policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}},
        seed=0,
    ).learn(800)
    _, lengths = evaluate_policy(model, env, 2, deterministic=False, return_episode_rewards=True)
    # A life lasts about 25 steps, and a game has five.
    assert min(lengths + [episode["l"] for episode in model.ep_info_buffer]) > 100
    assert len(model.ep_info_buffer) >= 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"game": "Brekout"}, "Did you mean 'Breakout'"),
        ({"game": "ALE/Pong-v5"}, "Did you mean 'Pong'"),
        ({"game": "Warlords"}, "one-player"),
        ({"game": "Pong", "protocol": "v5"}, "`protocol` must be 'noop' or 'sticky'"),
        ({"game": "Pong", "n_envs": 0}, "`n_envs` must be"),
    ],
)
def test_invalid_arguments_raise_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        AtariVecEnv(**arguments)


def test_invalid_calls_raise_before_reaching_emulator():
    env = AtariVecEnv("ms_pacman")
    with pytest.raises(RuntimeError, match="reset"):
        env.step([0])
    env.reset()
    with pytest.raises(ValueError, match="not all in Discrete"):
        env.step([9])
    with pytest.raises(TypeError, match="cannot be saved"):
        pickle.dumps(env)


def test_human_normalized_scores():
    np.testing.assert_allclose(human_normalized("Pong", np.array([-20.7, 14.6, -3.05])), [0, 1, 0.5])
    assert human_normalized("ms_pacman", 6951.6) == human_normalized("MsPacman", 6951.6) == 1
    with pytest.raises(ValueError, match="'Tetris' is not one"):
        human_normalized("Tetris", 0)


def test_minatar_seed_determines_episode_in_used_env():
    env = MinAtarEnv("SpaceInvaders", sticky_action_prob=0.9, render_mode="rgb_array")

    def run_episode(action):
        env.reset(seed=0)
        return [env.step(action)[0] for _ in range(30)]

    first = run_episode(1)
    run_episode(3)
    np.testing.assert_array_equal(run_episode(1), first)
    assert (env.render().shape, env.render().dtype) == ((240, 240, 3), np.uint8)


def interrupt_after_send(env, monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(env._emulators._env, "recv", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        env.step(np.array([2]))
    with pytest.raises(RuntimeError, match="interrupted"):
        env.step(np.array([2]))


@pytest.mark.parametrize("interrupt", [lambda env, _: env.step_async(np.array([2])), interrupt_after_send])
def test_reset_discards_interrupted_step(interrupt, monkeypatch):
    env = AtariVecEnv("Pong", max_noops=0)
    expected = collect_steps(env, 30)[0]
    interrupt(env, monkeypatch)
    np.testing.assert_array_equal(collect_steps(env, 30)[0], expected)


def test_state_dict_restores_games_from_bounded_log(monkeypatch):
    monkeypatch.setattr("sb3_qext.envs.atari_emulators.RESEED_INTERVAL", 45)
    original, restored = (AtariVecEnv("Breakout", 2, max_frames=130, sticky=0.25) for _ in range(2))
    collect_steps(original, 100)
    state = pickle.loads(pickle.dumps(original.state_dict()))
    assert len(state["emulators"]["log"]) < 45
    restored.load_state_dict(state)
    for actions in np.random.default_rng(0).integers(4, size=(40, 2)):
        (*expected, expected_infos), (*actual, infos) = original.step(actions), restored.step(actions)
        np.testing.assert_equal(actual, expected)
        assert infos[0].get("episode", {}).get("l") == expected_infos[0].get("episode", {}).get("l")


def test_missing_ale_py_error_names_extra_and_python_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(ImportError, match=r"Python 3\.14.*sb3-qext\[atari\]"):
        AtariVecEnv("Pong")


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("game", GAMES)
def test_minatar_state_dict_restores_episode(game, seed):
    def run_steps(env):
        results = [env.step(action)[:3] for action in np.random.default_rng(0).integers(6, size=30)]
        return *results, env.reset()[0]

    original, restored = (MinAtarEnv(game, sticky_action_prob=0.5) for _ in range(2))
    original.reset(seed=seed)
    run_steps(original)
    for _ in range(15):
        original.step(5)
    state = original.state_dict()
    expected = run_steps(original)
    restored.load_state_dict(state)
    np.testing.assert_equal(run_steps(restored), expected)
