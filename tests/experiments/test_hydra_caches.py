import copy

from omegaconf import OmegaConf

from tests.experiments.helpers import TINY_RUN_OVERRIDES, compose_config


def test_cached_composition_equals_uncached_composition_after_mutation(hydra_caches):
    def compose_demo():
        return compose_config(
            "experiment=demo", "algo=rainbow", *TINY_RUN_OVERRIDES, "env.kwargs.note='${recipe.batch_size}'"
        )

    original = compose_demo()
    duplicate = copy.deepcopy(original)
    duplicate.recipe.batch_size = 3
    duplicate.recipe.policy_kwargs.net_arch.append(3)
    assert (original.env.kwargs.note, duplicate.env.kwargs.note) == (8, 3)
    assert original.recipe.policy_kwargs.net_arch == [8]
    original.recipe.policy_kwargs.net_arch.append(4)
    original.algo.n_steps = 99
    cached = OmegaConf.to_container(compose_demo())
    hydra_caches.undo()
    assert OmegaConf.to_container(compose_demo()) == cached
