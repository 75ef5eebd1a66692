import pytest

from sb3_qext.networks.config import NetworkConfig


def test_pop_from_removes_only_network_options():
    arguments = {"dueling": True, "noise_sigma": 0.0, "net_arch": [8]}
    config = NetworkConfig.pop_from(arguments)
    assert arguments == {"net_arch": [8]}
    assert config.get_non_default_options() == {"dueling": True, "noise_sigma": 0.0}


@pytest.mark.parametrize(
    ("name", "value"), [("dueling", "yes"), ("noise_sigma", -1), ("normalize_observations", "images"), ("branching", 2)]
)
def test_invalid_option_raises_value_error(name, value):
    with pytest.raises(ValueError, match=f"`{name}` must be"):
        NetworkConfig(**{name: value})
