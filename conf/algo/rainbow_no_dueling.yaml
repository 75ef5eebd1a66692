defaults:
  - rainbow
  - _self_

dueling: false
