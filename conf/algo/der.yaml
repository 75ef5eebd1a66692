# @package _global_
defaults:
  - rainbow@algo
  - override /env: atari100k
  - override /recipe: der
