# @package _global_
# Double, dueling and prioritized DQN beside SB3's DQN. The tasks and their lengths were chosen so that each extension
# should help on one of them. The seeds were not used for that choice.
defaults:
  - override /recipe: sb3

# Shared by all five variants. Actions are uniformly random, so they learn from the same data distribution.
recipe:
  learning_rate: 5.0e-3
  buffer_size: 20000
  learning_starts: 500
  train_freq: 16
  target_update_interval: 400
  exploration_final_eps: 1.0

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(100,108)
      env: overestimation,similar_actions,rare_reward
      algo: sb3_dqn,dqn,double_dqn,dueling_dqn,prioritized_dqn
