# @package _global_
defaults:
  - override /recipe: fitted_q

algo:
  _target_: sb3_qext.FittedQIteration
# These count iterations here, not env steps.
total_timesteps: 50
log_every: 1
eval:
  every: 5
