# The defaults of NAF, which needs smaller steps than a critic does.
learning_rate: 4.0e-4
final_learning_rate: 0.0
buffer_size: 1000000
learning_starts: 1000
batch_size: 128
gamma: 0.99
train_freq: 1
gradient_steps: 1
gradient_steps_per_env: true
tau: 0.005
target_update_interval: 1
target_update_unit: update
loss: squared
max_grad_norm: 10.0
exploration_noise: 0.2
layer_norm: true
normalize_observations: true
normalize_rewards: true
policy_kwargs:
  net_arch: [128, 128]
