# Wang et al. 2016.
defaults:
  - double_dqn
  - _self_

learning_rate: 6.25e-5
max_grad_norm: 10.0
