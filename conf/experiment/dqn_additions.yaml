# @package _global_
# DQN, and DQN with each of Rainbow's six components individually.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
      algo: dqn,double_dqn,dueling_dqn,prioritized_dqn,noisy_dqn,c51,n_step_dqn
