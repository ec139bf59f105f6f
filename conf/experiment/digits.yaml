# @package _global_
# scikit-learn's 8x8 handwritten digits, through a convolutional potential.
defaults:
  - override /model: conv_potential

task:
  _target_: node_train.tasks.classification.build
  channels: 8
  kernel: 3
  stride: 1
  pool: false
  noise: 0.3
  validation: 0.1
  test: 0.2

steps: 1000
decay_steps: 1000
optimizer:
  learning_rate: 5e-3
solver:
  rtol: 1e-3
  atol: 1e-3
  max_steps: 256
