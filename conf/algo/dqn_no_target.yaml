# @package _global_
# A target network that is copied after every update equals the online network.
defaults:
  - dqn@algo
  - _self_

recipe:
  target_update_interval: 1
  target_update_unit: update
