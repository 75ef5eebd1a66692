# Textbook Q-learning: squared loss, no normalization, no clipping.
learning_rate: 5.0e-4
buffer_size: 100000
learning_starts: 1000
batch_size: 64
gamma: 0.99
train_freq: 4
gradient_steps: 1
gradient_steps_per_env: true
target_update_interval: 500
loss: squared
max_grad_norm: null
exploration_fraction: 0.2
exploration_final_eps: 0.05
n_quantiles: 32
layer_norm: false
normalize_observations: false
normalize_rewards: false
noise_sigma: 0.5
noise_interval: 1
epsilon_greedy: auto
policy_kwargs:
  net_arch: [64, 64]
