# @package _global_
defaults:
  - override /recipe: atari_fast

env:
  _target_: sb3_qext.AtariVecEnv
  game: Pong
  protocol: noop
total_timesteps: 1000000
eval:
  every: 50000
  episodes: 5
  final_episodes: 30
  # Rare random actions prevent an endless episode in games that wait for the FIRE action.
  epsilon: 0.001
  n_envs: 5
hydra:
  sweep:
    subdir: ${hydra.job.num}-${hydra.runtime.choices.algo}-${hydra.runtime.choices.env}-${env.game}-seed${seed}
