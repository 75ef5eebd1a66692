# The tuned version in van Hasselt et al. 2016.
defaults:
  - nature_dqn
  - _self_

target_update_interval: 30000
exploration_final_eps: 0.01
