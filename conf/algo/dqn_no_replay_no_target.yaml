# @package _global_
defaults:
  - dqn_no_replay
  - dqn_no_target
