# @package _global_
# Hyperparameter search with Optuna, configured in hydra/sweeper/tuning.yaml. Needs the `optuna` extra.
defaults:
  - override /hydra/sweeper: tuning

hydra:
  mode: MULTIRUN
