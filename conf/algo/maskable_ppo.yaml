# @package _global_
# Baseline: sb3-contrib's MaskablePPO, with the defaults of its class.
defaults:
  - override /recipe: sb3

algo:
  _target_: sb3_contrib.MaskablePPO
