# @package _global_
# Lotka-Volterra rates from the Hudson's Bay pelts. Give data.path=hudson_bay_lynx_hare.csv.
defaults:
  - series
  - override /model: lotka_volterra
  - _self_

data:
  time: Year
  observed: [Hare, Lynx]

task:
  initial: learned
  window: 21
  log: true
  validation: 0
  test: 0

batch_size: 1
optimizer:
  learning_rate: 2e-2
