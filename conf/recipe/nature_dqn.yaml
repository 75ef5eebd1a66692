# Mnih et al. 2015.
defaults:
  - atari
  - _self_

learning_rate: 2.5e-4
exploration_final_eps: 0.1
policy_kwargs:
  optimizer_class: stable_baselines3.common.sb2_compat.rmsprop_tf_like.RMSpropTFLike
  # eps is 0.01 / 32², inside the root.
  optimizer_kwargs: {alpha: 0.95, centered: true, eps: 9.765625e-6}
