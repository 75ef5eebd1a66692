# @package _global_
defaults:
  - n_step_dqn@algo
  - _self_
  - override /env: atari100k
  - override /recipe: drq

algo:
  double: true
  dueling: true
