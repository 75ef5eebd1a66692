# @package _global_
# Baseline: SB3's PPO, with the defaults of its class.
defaults:
  - override /recipe: sb3

algo:
  _target_: stable_baselines3.PPO
