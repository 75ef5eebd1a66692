# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: FrozenLake-v1
total_timesteps: 200000
eval:
  every: 10000
  n_envs: 10
  episodes: 100
  final_episodes: 1000
