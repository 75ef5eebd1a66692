# @package _global_
defaults:
  - continuous_dqn
  - _self_

algo:
  maximizer: cem
