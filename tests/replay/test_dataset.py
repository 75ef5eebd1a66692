import json

import numpy as np
import pandas as pd
import pytest
import stable_baselines3 as sb3
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.env_util import make_vec_env

from sb3_qext import DQN
from sb3_qext.replay.dataset import infer_action_space, infer_observation_space, make_transitions, to_channels_first
from sb3_qext.replay.dataset_sources import read_dataset
from sb3_qext.replay.random_rollouts import collect_random_transitions
from tests.tasks import Corridor, Counter, make_corridor

# A terminated episode, a truncated one, and an unfinished one.
COLUMNS = {
    "observations": np.array([2, 3, 1, 0, 2, 1]),
    "actions": np.array([1, 1, 0, 0, 0, 1]),
    "rewards": np.array([0, 1, 0, 0.17, 0, 0]),
    "next_observations": np.array([3, 3, 0, 0, 1, 2]),
    "terminations": np.array([0, 1, 0, 0, 0, 0], bool),
    "truncations": np.array([0, 0, 0, 1, 0, 0], bool),
}
ROWS = [(2, 1, 0, 0, 3), (3, 1, 1, 1, 3), (1, 0, 0, 0, 0), (0, 0, 0.17, 0, 0), (2, 0, 0, 0, 1), (1, 1, 0, 0, 2)]
DONES = COLUMNS["terminations"] | COLUMNS["truncations"]


def infer_spaces(source):
    return infer_observation_space(source), infer_action_space(source)


def load_transitions(dataset, *given_spaces):
    source = read_dataset(dataset)
    observation_space, action_space = given_spaces or infer_spaces(source)
    return make_transitions(source, to_channels_first(observation_space), action_space)


def load_rows(dataset):
    return list(zip(*load_transitions(dataset, spaces.Discrete(4), spaces.Discrete(2)), strict=True))


def replace_columns(**changes):
    return {name: column for name, column in (COLUMNS | changes).items() if column is not None}


def rename_columns(*names):
    return dict(zip(names, COLUMNS.values(), strict=True))


LAYOUTS = {
    "plain": COLUMNS,
    "d4rl": rename_columns("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    | {"infos/qpos": np.zeros(3), "metadata": np.array([{}])},
    "short": rename_columns("Obs", "ACT", "Reward", "Next Obs", "terminated", "truncated"),
    "sb3": replace_columns(terminations=None, truncations=None, dones=DONES, timeouts=COLUMNS["truncations"]),
    "float columns": {name: column[:, None].astype(float) for name, column in COLUMNS.items()},
    "steps by envs": {name: column.reshape(3, 2) for name, column in COLUMNS.items()},
    "no truncations": replace_columns(truncations=None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_column_layouts_give_same_transitions(layout, tmp_path):
    np.savez_compressed(tmp_path / "log.npz", **LAYOUTS[layout])
    assert load_rows(LAYOUTS[layout]) == load_rows(tmp_path / "log.npz") == load_rows(str(tmp_path / "log.npz")) == ROWS


def test_lists_and_data_frames_give_same_transitions():
    assert load_rows({name: column.tolist() for name, column in COLUMNS.items()}) == ROWS
    assert load_rows(pd.DataFrame(replace_columns(observations=list(COLUMNS["observations"][:, None])))) == ROWS


def test_derived_next_observations_stay_within_episode():
    after_termination = (3, 1, 1, 1, 1)
    expected = [ROWS[0], after_termination, ROWS[2], ROWS[4]]
    assert load_rows(replace_columns(next_observations=None)) == expected
    assert load_rows(replace_columns(next_observations=None, truncations=None, done=DONES)) == expected
    assert load_rows(replace_columns(next_observations=None, observations=[2, 3, 1, 0, 2, 1, 2])) == [
        *expected,
        ROWS[5],
    ]


def test_terminated_and_truncated_step_counts_as_terminated():
    assert load_rows(replace_columns(truncations=DONES)) == ROWS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None, "terminations": None}, "no column `rewards` or `terminations`"),
        ({"actions": [0, 1]}, "unequal lengths.*'actions': 2"),
        ({"rewards": [0, 0, np.nan, 0, np.inf, 0]}, r"`rewards` contains nan in row 2.*\(2 such"),
        ({"actions": [0, 0, 0, 0, 2, 0]}, r"`actions` contains 2 in row 4, which is outside Discrete\(2\)"),
        ({"actions": [0, 0.5, 0, 0, 0, 0]}, "`actions` contains 0.5 in row 1"),
        ({"actions": np.eye(6, 2)}, r"row of `actions` has the shape \(2,\)"),
        ({"actions": list("LRLRLR")}, "`actions` must be an array of numbers"),
        ({"next_observations": [0, 0, 0, 0, 0, -1]}, "`next_observations` contains -1 in row 5"),
        ({"observations": [[0], [1, 2]]}, "`observations` cannot be read"),
        ({"terminations": np.full(6, 0.99)}, "`terminations` contains 0.99"),
        ({"rewards": np.zeros((6, 2))}, "`rewards` must be"),
        ({"obs": COLUMNS["observations"]}, "`observations` and `obs` both contain"),
        (
            {"terminations": None, "truncations": None, "dones": DONES},
            "does not distinguish terminations from truncations",
        ),
        ({"next_observations": None, "truncations": None}, "no `next_observations`"),
        ({name: [] for name in COLUMNS}, "empty"),
    ],
)
def test_invalid_column_error_names_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        load_rows(replace_columns(**changes))


class FileCreatingPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_pickles_are_not_loaded(tmp_path):
    payload = np.array([FileCreatingPayload(tmp_path / "marker")] * 6)
    np.savez(tmp_path / "log.npz", **replace_columns(observations=payload))
    payload.dump(tmp_path / "log.pkl")
    with pytest.raises(ValueError, match=r"`observations` cannot be read.*No pickle"):
        load_transitions(tmp_path / "log.npz")
    with pytest.raises(ValueError, match=r"not a valid \.npz"):
        load_transitions(tmp_path / "log.pkl")
    assert not (tmp_path / "marker").exists()


def test_spaces_are_inferred_and_images_transposed(tmp_path):
    images = np.arange(6 * 5 * 4 * 3).reshape(6, 5, 4, 3).astype(np.uint8)
    entries = {"cell": COLUMNS["observations"], "image": images, "speed": np.ones((6, 2))}
    flat_columns = {f"{name}/{key}": array for name in ("obs", "next_obs") for key, array in entries.items()}
    np.savez(tmp_path / "log.npz", **replace_columns(observations=None, next_observations=None, **flat_columns))
    assert infer_spaces(read_dataset(tmp_path / "log.npz")) == (
        spaces.Dict(
            cell=spaces.Discrete(4),
            image=spaces.Box(0, 255, (5, 4, 3), np.uint8),
            speed=spaces.Box(-np.inf, np.inf, (2,)),
        ),
        spaces.Discrete(2),
    )
    np.testing.assert_array_equal(
        load_transitions(tmp_path / "log.npz").observations["image"], images.transpose(0, 3, 1, 2)
    )


def assert_corridor_transitions(data, row_count):
    assert len(data.rewards) == row_count
    assert data.terminations.any()
    for state, action, reward, terminated, next_state in zip(*data, strict=True):
        assert (next_state, reward, terminated) == pytest.approx(Corridor().get_transition(state, action))


@pytest.mark.parametrize(
    ("algorithm", "first_action", "settings"),
    [(sb3.DQN, 0, {"n_steps": 3}), (DQN, 5, {"n_steps": 3, "optimize_memory_usage": True, "prioritized": True})],
)
def test_full_buffer_gives_one_step_transitions(algorithm, first_action, settings):
    env = make_vec_env(make_corridor, 2, env_kwargs={"first_action": first_action})
    model = algorithm("MlpPolicy", env, buffer_size=100, learning_starts=999, seed=0, **settings).learn(152)
    assert_corridor_transitions(load_transitions(model.replay_buffer), 100)


def test_memory_optimized_sb3_buffer_drops_only_overwritten_row():
    settings = {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = sb3.DQN("MlpPolicy", Counter(), buffer_size=10, **settings).learn(16)
    with pytest.warns(UserWarning, match="time limits count as terminations"):
        data = load_transitions(model.replay_buffer)
    assert sorted(data.observations[:, 0]) == list(range(7, 16))
    assert (data.next_observations == data.observations + 1).all()


def test_random_transitions_keep_final_observation():
    generator = np.random.default_rng(0)
    env = make_vec_env(make_corridor, 3, env_kwargs={"first_action": 5}, seed=0)
    assert_corridor_transitions(load_transitions(collect_random_transitions(env, 100, generator)), 102)
    env = make_vec_env(lambda: Counter("dict", limit=2))
    data = load_transitions(collect_random_transitions(env, 4, generator))
    assert data.next_observations["vector"].ravel().tolist() == [1, 2, 1, 2]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_minari_dataset_loads_by_object_and_id(tmp_path, monkeypatch):
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=[*COLUMNS["observations"][rows], COLUMNS["next_observations"][rows][-1]],
            **{name: list(COLUMNS[name][rows]) for name in ("actions", "rewards", "terminations", "truncations")},
        )
        for rows in (slice(0, 2), slice(2, 4), slice(4, 6))
    ]
    given_spaces = {"observation_space": spaces.Discrete(4), "action_space": spaces.Discrete(3)}
    dataset = minari.create_dataset_from_buffers("corridor/random-v0", episodes, **given_spaces)
    assert load_rows(dataset) == load_rows("corridor/random-v0") == ROWS
    assert infer_spaces(read_dataset(dataset)) == tuple(given_spaces.values())

    # Without the spaces, Minari would call the entry point in the metadata.
    metadata_path = tmp_path / "corridor/random-v0/data/metadata.json"
    metadata = json.loads(metadata_path.read_text())
    del metadata["action_space"]
    metadata["env_spec"] = EnvSpec("Marker-v0", "os:mkdir", kwargs={"path": str(tmp_path / "marker")}).to_json()
    metadata_path.write_text(json.dumps(metadata))
    with pytest.raises(ValueError, match="does not store its spaces"):
        read_dataset("corridor/random-v0")
    assert not (tmp_path / "marker").exists()
