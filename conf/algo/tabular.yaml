# @package _global_
defaults:
  - override /env: taxi
  - override /recipe: tabular

algo:
  _target_: sb3_qext.TabularQLearning
  double: false
