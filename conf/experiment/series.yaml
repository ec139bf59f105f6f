# @package _global_
# Measured series from a file. docs/data.md and docs/fitting.md describe each key.
defaults:
  - override /model: corrected_linear

data:
  path: null
  time: null
  dt: null
  observed: null
  inputs: []
  id: null
  time_format: null
  decimal: null
  doses: null
  encoding: null
  names: null
  missing: null
  sheet: null
  any_scale: null # true accepts a separate record that seems to be in other units
  training: {rows: null, series: null}
  validation: {rows: null, series: null, path: null, observed: null, inputs: null}
  test: {rows: null, series: null, path: null, observed: null, inputs: null}

task:
  _target_: node_train.tasks.series.build
  data: ${data}
  method: auto
  # Null is chosen from the training and validation parts.
  hidden: null
  warmup: null
  window: null
  interpolation: null
  log: false
  validation: 0.15
  test: 0.15
  refit: true
  # Only for method=gradient.
  initial: inferred
  grow_steps: 300

steps: 1500
decay_steps: 1500
optimizer:
  learning_rate: 5e-3
solver:
  rtol: 1e-3
  atol: 1e-4
