defaults:
  - rainbow
  - _self_

double: false
