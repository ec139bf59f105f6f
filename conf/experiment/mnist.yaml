# @package _global_
# An ODE classifier of small images, such as MNIST's. Give data.path=FILE.npz.
defaults:
  - classify
  - override /solver: midpoint
  - override /optimizer: adamw
  - _self_

task:
  channels: 32
  kernel: 7
  stride: 4
  pool: false
  shift: 0.07

steps: 18000
decay_steps: 18000
batch_size: 64
validate_every: 2000
model:
  width: 64
optimizer:
  learning_rate: 3e-3
  weight_decay: 0.05
solver:
  dt: 0.5
  max_steps: 16
