# Data-Efficient Rainbow (van Hasselt et al. 2019), for 100,000 steps.
defaults:
  - rainbow
  - _self_

learning_rate: 1.0e-4
buffer_size: 100000
learning_starts: 1600
train_freq: 1
target_update_interval: 2000
target_update_unit: update
n_steps: 20
noise_sigma: 0.1
exploration_steps: 3600
policy_kwargs:
  features_extractor_class: sb3_qext.Convolutions
  features_extractor_kwargs:
    layers: [[32, 5, 5], [64, 5, 5]]
  net_arch: [256]
