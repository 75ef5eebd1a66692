# DrQ(ε) (Kostrikov et al. 2021, with the ε of Agarwal et al. 2021), for 100,000 steps.
defaults:
  - rainbow
  - _self_

learning_rate: 1.0e-4
buffer_size: 100000
learning_starts: 1600
train_freq: 1
target_update_interval: 1
target_update_unit: update
n_steps: 10
exploration_steps: 6600
augment: true
