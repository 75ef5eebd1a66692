from itertools import combinations

from sb3_qext.envs.seeds import MAX_ENVS, MAX_EPISODES, get_curve_seeds, get_final_seeds, get_first_training_seed


def test_seed_ranges_do_not_overlap():
    training = [
        range(get_first_training_seed(seed), get_first_training_seed(seed) + MAX_ENVS) for seed in (0, 1, 2, 2**32 - 1)
    ]
    for first, second in combinations([get_curve_seeds(MAX_EPISODES), get_final_seeds(MAX_EPISODES), *training], 2):
        assert first.stop <= second.start
