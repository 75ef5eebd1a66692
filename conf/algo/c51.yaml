defaults:
  - dqn
  - _self_

distribution: categorical
