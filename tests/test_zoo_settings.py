"""The checks of our Zoo hyperparameter files that do not need the Zoo."""

import pytest
import yaml

import sb3_qext
from sb3_qext.zoo.registration import ZOO_ENTRIES, get_settings_path
from tests.agents.test_contracts import AGENTS


def test_every_agent_is_registered():
    assert {entry.class_name for entry in ZOO_ENTRIES.values()} == {agent.__name__ for agent in AGENTS.values()}


def test_discrete_settings_equal_classic_control_recipe():
    recipe = sb3_qext.recipe("classic_control")
    assert recipe.pop("final_learning_rate") == 0
    for settings in yaml.safe_load(get_settings_path("rainbow").read_text()).values():
        assert settings.pop("n_timesteps") > 0
        learning_rate = float(settings["learning_rate"].removeprefix("lin_"))
        assert settings | {"learning_rate": pytest.approx(learning_rate)} == recipe | {"policy": "MlpPolicy"}
