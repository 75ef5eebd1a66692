# @package _global_
defaults:
  - atari
  - _self_
  - override /recipe: der

env:
  protocol: atari100k
total_timesteps: 100000
eval:
  every: 20000
  final_episodes: 100
