# @package _global_
# A flow by a convolutional potential for a GPU, on 3x224x224.
defaults:
  - image_flow
  - override /model: conv_potential
  - override /solver: tsit5
  - _self_

data:
  random_shape: [3, 224, 224] # without data.path

steps: 50000
decay_steps: 50000
batch_size: 16
validate_every: 1000
model:
  width: 64
optimizer:
  learning_rate: 1e-3
solver:
  rtol: 1e-3
  atol: 1e-3
  max_steps: 256
