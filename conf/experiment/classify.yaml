# @package _global_
# Signals or images from an NPZ file with x and y, and perhaps x_test and y_test.
defaults:
  - override /model: conv_field

data:
  path: null
  axes: null
  any_scale: null # true accepts a held-out part that seems to be in other units

task:
  _target_: node_train.tasks.classification.build
  data: ${data}
  channels: 16
  kernel: 3
  stride: 1
  pool: true
  noise: 0.0
  shift: 0.0
  validation: 0.1
  test: 0.2

steps: 2000
decay_steps: 2000
model:
  width: 32
optimizer:
  learning_rate: 1e-2
solver:
  rtol: 1e-3
  atol: 1e-3
  max_steps: 256
