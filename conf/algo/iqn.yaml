defaults:
  - dqn
  - _self_

distribution: implicit
