# All other settings are the class's own defaults. Box observations need `bins`.
default: &default
  n_timesteps: 200000
  policy: TabularPolicy

Taxi-v4:
  <<: *default
  n_timesteps: 500000
