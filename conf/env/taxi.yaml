# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: Taxi-v4
total_timesteps: 500000
eval:
  every: 25000
  n_envs: 10
