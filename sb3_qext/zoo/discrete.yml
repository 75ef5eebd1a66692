# The classic_control recipe, for DQN and its presets.
default: &default
  n_timesteps: 100000
  policy: MlpPolicy
  # Decays to zero. The Zoo would convert a plain number to a constant schedule.
  learning_rate: lin_2e-3
  buffer_size: 200000
  learning_starts: 1000
  batch_size: 128
  gamma: 0.993
  train_freq: 4
  gradient_steps: 1
  gradient_steps_per_env: true
  target_update_interval: 125
  loss: squared
  max_grad_norm: 10.0
  epsilon_greedy: true
  exploration_fraction: 0.3
  exploration_final_eps: 0.05
  prioritized_alpha: 0.5
  n_atoms: 51
  n_quantiles: 32
  noise_sigma: 0.3
  noise_interval: 32
  layer_norm: true
  normalize_observations: true
  normalize_rewards: true
  policy_kwargs:
    net_arch: [128, 128]

CartPole-v1:
  <<: *default
  n_timesteps: 50000

MountainCar-v0:
  <<: *default
  n_timesteps: 120000

LunarLander-v3:
  <<: *default
  n_timesteps: 100000
