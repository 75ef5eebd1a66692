# @package _global_
defaults:
  - override /recipe: classic_control

env:
  id: CliffWalking-v1
total_timesteps: 100000
eval:
  every: 5000
  n_envs: 10
  # The env has no time limit, and an early greedy policy can loop forever.
  max_episode_steps: 200
