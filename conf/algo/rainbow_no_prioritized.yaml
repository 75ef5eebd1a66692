defaults:
  - rainbow
  - _self_

prioritized: false
