# @package _global_
# Baseline: SB3's DQN, with the defaults of its class.
defaults:
  - override /recipe: sb3

algo:
  _target_: stable_baselines3.DQN
