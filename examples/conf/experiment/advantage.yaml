# @package _global_
defaults:
  - override /env: cartpole

hydra:
  mode: MULTIRUN
  sweeper:
    params:
      seed: range(5)
      algo: double_dqn,advantage_dqn
      per_algo.advantage_dqn.alpha: 0.3,0.9
