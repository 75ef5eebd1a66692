defaults:
  - dqn
  - _self_

noisy: true
