# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: sb3_qext.envs.diagnostic_tasks:Overestimation-v0
total_timesteps: 6000
eval:
  every: 600
  episodes: 100
  final_episodes: 400
  n_envs: 50
  env_kwargs:
    is_evaluation: true
