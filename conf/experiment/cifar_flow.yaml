# @package _global_
# An image flow for a GPU, on 3x32x32 with the batch and the tolerances of Finlay et al. (2020).
defaults:
  - image_flow
  - override /solver: dopri5
  - _self_

data:
  random_shape: [3, 32, 32] # without data.path

steps: 50000
decay_steps: 50000
batch_size: 200
validate_every: 1000
model:
  width: 256
  depth: 3
optimizer:
  learning_rate: 1e-3
solver:
  rtol: 1e-5
  atol: 1e-5
  max_steps: 256
