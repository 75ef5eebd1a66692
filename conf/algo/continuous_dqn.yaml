# @package _global_
defaults:
  - override /env: pendulum
  - override /recipe: continuous_control

algo:
  _target_: sb3_qext.ContinuousDQN
  maximizer: cem
  double: false
  clipped_double: false
  prioritized: false
  n_steps: ${oc.select:recipe.n_steps,3}
