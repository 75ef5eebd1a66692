defaults:
  - rainbow
  - _self_

n_steps: 1
