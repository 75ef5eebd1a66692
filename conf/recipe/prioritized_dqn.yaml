# Schaul et al. 2016. The agent's default alpha and beta are the paper's, by rank too.
defaults:
  - double_dqn
  - _self_

learning_rate: 6.25e-5
policy_kwargs:
  # 0.01 / 128².
  optimizer_kwargs: {eps: 6.103515625e-7}
