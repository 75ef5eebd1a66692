defaults:
  - dqn
  - _self_

dueling: true
