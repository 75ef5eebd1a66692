# @package _global_
defaults:
  - override /recipe: continuous_control

env:
  id: Pendulum-v1
total_timesteps: 20000
eval:
  every: 1000
  n_envs: 10
