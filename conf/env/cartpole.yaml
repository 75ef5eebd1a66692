# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: CartPole-v1
total_timesteps: 50000
eval:
  every: 2500
  n_envs: 10
