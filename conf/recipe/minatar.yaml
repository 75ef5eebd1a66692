# MinAtar's own network (Young and Tian 2019), on a schedule near that of Revisiting Rainbow (Obando-Ceron and Castro
# 2021). It makes half as many updates at twice the learning rate, so that a million steps take minutes on one core.
learning_rate: 5.0e-4
final_learning_rate: null
buffer_size: 100000
learning_starts: 1000
batch_size: 32
gamma: 0.99
train_freq: 8
gradient_steps: 1
gradient_steps_per_env: true
target_update_interval: 1000
loss: squared
max_grad_norm: 10.0
exploration_steps: 100000
exploration_final_eps: 0.01
n_steps: 3
prioritized_alpha: 0.5
n_quantiles: 32
layer_norm: false
normalize_observations: false
normalize_rewards: false
noise_sigma: 0.5
noise_interval: 1
epsilon_greedy: auto
policy_kwargs:
  optimizer_kwargs: {eps: 3.125e-4}
