# Not in config.yaml, whose overrides would take precedence over those of an experiment.
defaults:
  - override hydra/sweeper: checked
  - override hydra/launcher: local
