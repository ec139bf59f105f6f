# @package _global_
defaults:
  - override /model: ot_potential

task:
  _target_: rings.build
  rings: 2

steps: 500
decay_steps: 500
batch_size: 128
optimizer:
  learning_rate: 2e-2
solver:
  rtol: 1e-3
  atol: 1e-3
  max_steps: 256
