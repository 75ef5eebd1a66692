# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: sb3_qext.envs.counterexamples:MaximizationBias-v0
total_timesteps: 2000
eval:
  every: 200
  episodes: 100
  final_episodes: 2000
  bias_episodes: 200
  n_envs: 50
