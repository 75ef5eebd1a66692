# @package _global_
defaults:
  - override /recipe: minatar

env:
  _target_: sb3_qext.MinAtarEnv
  game: Breakout
  n_envs: 8
total_timesteps: 1000000
log_every: 10000
eval:
  every: 50000
  n_envs: 10
hydra:
  sweep:
    subdir: ${hydra.job.num}-${hydra.runtime.choices.algo}-${hydra.runtime.choices.env}-${env.game}-seed${seed}
