# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: Acrobot-v1
total_timesteps: 100000
eval:
  every: 5000
  n_envs: 10
