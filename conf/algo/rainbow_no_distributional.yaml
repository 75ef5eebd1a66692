defaults:
  - rainbow
  - _self_

distribution: scalar
