"""The ``sb3-qext`` command: Hydra sweeps, W&B logging and reports."""
