"""Hyperparameter search with Optuna: `sb3-qext train experiment=tune`."""
