# @package _global_
# A neural CDE on the series x [samples, times, channels] of an NPZ file, with NaN in their gaps.
defaults:
  - override /model: neural_cde
  - override /solver: midpoint

data:
  path: null
  axes: null
  any_scale: null # true accepts a held-out part that seems to be in other units

task:
  _target_: node_train.tasks.series_classification.build
  data: ${data}
  drop: 0.0
  noise: 0.1
  restraint: 5.0
  validation: 0.1
  test: 0.2

steps: 3000
decay_steps: 3000
validate_every: 250
optimizer:
  learning_rate: 5e-3
solver:
  dt: 1.0 # in rows. Whatever it is, a step ends on each row.
