"""Registration and default hyperparameters of sb3_qext's agents for RL Baselines3 Zoo."""
