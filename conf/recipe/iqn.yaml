# Dabney et al. 2018.
defaults:
  - qrdqn
  - _self_

learning_starts: 20000
exploration_steps: 1020000
max_grad_norm: null
n_quantiles: 64
