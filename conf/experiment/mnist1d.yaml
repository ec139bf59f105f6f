# @package _global_
# Greydanus's MNIST-1D. Give data.path=mnist1d.npz.
defaults:
  - classify
  - override /solver: midpoint
  - _self_

task:
  kernel: 5

steps: 1500
decay_steps: 1500
solver:
  dt: 0.25
