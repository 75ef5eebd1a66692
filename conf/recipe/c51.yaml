# Bellemare et al. 2017.
defaults:
  - atari
  - _self_

learning_rate: 2.5e-4
max_grad_norm: 10.0
policy_kwargs:
  # 0.01 / 32.
  optimizer_kwargs: {eps: 3.125e-4}
