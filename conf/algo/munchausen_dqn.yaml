defaults:
  - dqn
  - _self_

munchausen: true
