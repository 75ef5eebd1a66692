defaults:
  - n_step_dqn
  - _self_

double: true
dueling: true
noisy: true
prioritized: true
distribution: categorical
