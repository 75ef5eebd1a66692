# Hessel et al. 2018.
defaults:
  - atari
  - _self_

learning_starts: 20000
target_update_interval: 8000
max_grad_norm: 10.0
n_steps: 3
prioritized_alpha: 0.5
prioritized_beta: 0.4
# For the variants without noisy layers.
exploration_steps: 62500
policy_kwargs:
  optimizer_kwargs: {eps: 1.5e-4}
