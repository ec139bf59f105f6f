# @package _global_
# The grid with 100 times the diffusion, which makes it stiff.
defaults:
  - grid
  - override /solver: split
  - _self_

task:
  diffusion: 2000.0
