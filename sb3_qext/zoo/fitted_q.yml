default:
  # Iterations, as are the Zoo's --eval-freq and --save-freq.
  n_timesteps: 50
  policy: MlpPolicy
  # Or the path of an .npz file, or the id of a local Minari dataset.
  dataset: random
