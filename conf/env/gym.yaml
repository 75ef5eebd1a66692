# @package _global_
# Any environment: set env.id or env._target_.
defaults:
  - override /recipe: classic_control
