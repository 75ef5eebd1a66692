# @package _global_
defaults:
  - override /recipe: continuous_control

env:
  id: HalfCheetah-v5
total_timesteps: 100000
eval:
  every: 10000
  n_envs: 10
