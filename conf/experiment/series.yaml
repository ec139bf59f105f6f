# @package _global_
# Measured series from a CSV, TSV or NPZ file. docs/data.md describes each key.
defaults:
  - override /model: driven

data:
  path: null
  time: null
  dt: null
  observed: null
  inputs: []
  id: null
  time_format: null
  decimal: null
  test: {path: null, observed: null, inputs: null}

task:
  _target_: node_train.tasks.series.build
  data: ${data}
  hidden: 0
  initial: inferred
  warmup: null
  window: null
  grow_steps: 300
  interpolation: hold
  log: false
  validation: 0.15
  test: 0.15

steps: 1500
decay_steps: 1500
optimizer:
  learning_rate: 5e-3
solver:
  rtol: 1e-3
  atol: 1e-4
