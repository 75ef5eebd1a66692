# Dabney et al. 2017.
defaults:
  - c51
  - _self_

learning_rate: 5.0e-5
n_quantiles: 200
