# @package _global_
defaults:
  - override /recipe: baird

env:
  id: sb3_qext.envs.counterexamples:Baird-v0
total_timesteps: 3000
log_every: 250
eval:
  every: 250
  episodes: 1
  final_episodes: 1
  bias_episodes: 1
