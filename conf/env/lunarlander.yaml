# @package _global_
# Needs the box2d extra.
defaults:
  - override /recipe: classic_control

env:
  id: LunarLander-v3
total_timesteps: 100000
eval:
  every: 10000
  n_envs: 10
