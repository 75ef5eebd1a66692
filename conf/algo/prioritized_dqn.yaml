defaults:
  - dqn
  - _self_

prioritized: true
