defaults:
  - dqn
  - _self_

distribution: quantile
