# @package _global_
# Baseline: SB3's TD3, with the defaults of its class.
defaults:
  - override /env: pendulum
  - override /recipe: sb3

algo:
  _target_: stable_baselines3.TD3
