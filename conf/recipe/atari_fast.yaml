# Tuned for a CPU: a small network on images with the background subtracted, n-step returns and short schedules.
defaults:
  - atari
  - _self_

learning_rate: 5.0e-4
final_learning_rate: 5.0e-5
buffer_size: 200000
learning_starts: 10000
target_update_interval: 1000
max_grad_norm: 10.0
exploration_steps: 50000
n_steps: 5
prioritized_alpha: 0.5
n_quantiles: 32
noise_sigma: 0.1
layer_norm: true
normalize_observations: all
policy_kwargs:
  features_extractor_class: sb3_qext.Convolutions
  features_extractor_kwargs:
    layers: [[16, 8, 4], [32, 4, 2], [32, 3, 2]]
  net_arch: [256]
  optimizer_kwargs: {eps: 1.0e-5}
