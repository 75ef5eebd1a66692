# @package _global_
# Pong on one core: Double DQN with dueling, priorities and 5-step returns, on the atari_fast recipe at half its resolution.
defaults:
  - override /env: atari
  - override /algo: n_step_dqn

algo:
  double: true
  dueling: true
  prioritized: true
recipe:
  policy_kwargs:
    features_extractor_kwargs:
      layers: [[16, 4, 2], [32, 4, 2], [32, 3, 2]]
env:
  game: Pong
  n_envs: 8
  kwargs:
    screen_size: 42
total_timesteps: 250000
log_every: 5000
eval:
  every: 25000
  episodes: 3
