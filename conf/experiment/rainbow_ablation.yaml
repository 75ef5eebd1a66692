# @package _global_
# DQN, Rainbow, and Rainbow without each of its six components.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
      algo: >-
        dqn,rainbow,rainbow_no_double,rainbow_no_dueling,rainbow_no_prioritized,
        rainbow_no_noisy,rainbow_no_distributional,rainbow_no_n_step
