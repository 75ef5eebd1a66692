defaults:
  - double_dqn
  - _self_

_target_: advantage_learning.AdvantageDQN
alpha: 0.5
