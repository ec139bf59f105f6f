# @package _global_
# The Cascaded Tanks benchmark. Give data.path=cascaded_tanks.csv.
defaults:
  - series
  - override /model: cascaded_tanks
  - override /solver: midpoint
  - _self_

data:
  dt: 4
  observed: [yEst]
  inputs: [uEst]
  test: {observed: [yVal], inputs: [uVal]}

task:
  hidden: 1
  initial: learned
  warmup: 50
  window: 1024
  interpolation: hold # as the pump is
  grow_steps: 0
  validation: 0

batch_size: 1
steps: 3000
decay_steps: 3000
optimizer:
  learning_rate: 2e-2
solver:
  dt: 4
  max_steps: 1100
