# @package _global_
# A neural CDE on the series x [samples, times, channels] of an NPZ file, with NaN in their gaps.
defaults:
  - override /model: neural_cde
  - override /solver: midpoint

data:
  path: null
  axes: null

task:
  _target_: node_train.tasks.series_classification.build
  data: ${data}
  drop: 0.0
  noise: 0.1
  validation: 0.1
  test: 0.2

steps: 3000
decay_steps: 3000
validate_every: 250
optimizer:
  learning_rate: 5e-3
solver:
  dt: 2.0 # in rows
