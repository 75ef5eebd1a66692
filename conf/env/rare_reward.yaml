# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: sb3_qext.envs.diagnostic_tasks:RareReward-v0
total_timesteps: 12000
eval:
  every: 1200
  episodes: 100
  final_episodes: 400
  n_envs: 50
  env_kwargs:
    is_evaluation: true
