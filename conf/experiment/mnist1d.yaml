# @package _global_
# Greydanus's MNIST-1D. Give data.path=mnist1d.npz.
defaults:
  - classify
  - _self_

task:
  kernel: 5
