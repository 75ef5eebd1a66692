# @package _global_
defaults:
  - continuous_dqn
  - _self_
  - override /recipe: naf

algo:
  maximizer: quadratic
