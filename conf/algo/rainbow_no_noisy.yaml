defaults:
  - rainbow
  - _self_

noisy: false
