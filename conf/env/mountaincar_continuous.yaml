# @package _global_
defaults:
  - override /recipe: continuous_control

env:
  id: MountainCarContinuous-v0
total_timesteps: 50000
eval:
  every: 5000
  n_envs: 10
