# @package _global_
# DQN with its replay and its target network each on and off, and a case that diverges without the latter.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
      algo: dqn,dqn_no_replay,dqn_no_target,dqn_no_replay_no_target
      recipe: textbook
      eval.bias_episodes: 5
    studies:
      baird:
        - seed=range(5)
        - algo=dqn,dqn_no_replay,dqn_no_target,dqn_no_replay_no_target
        - env=baird
