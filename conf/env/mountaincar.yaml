# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: MountainCar-v0
total_timesteps: 120000
eval:
  every: 6000
  n_envs: 10
