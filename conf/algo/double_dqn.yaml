defaults:
  - dqn
  - _self_

double: true
