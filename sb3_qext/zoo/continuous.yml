# For Box actions. All other settings are the class's own defaults.
default: &default
  n_timesteps: 100000
  policy: MlpPolicy

Pendulum-v1:
  <<: *default
  n_timesteps: 20000
