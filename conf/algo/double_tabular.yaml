# @package _global_
defaults:
  - tabular
  - _self_

algo:
  double: true
