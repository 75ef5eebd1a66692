# @package _global_
# Each batch is sampled from the most recent transitions only.
defaults:
  - dqn@algo
  - _self_

recipe:
  buffer_size: ${recipe.batch_size}
