# @package _global_
defaults:
  - continuous_dqn
  - _self_

algo:
  clipped_double: true
