# @package _global_
# A continuous normalising flow on the images x of an NPZ file. Give data.path=FILE.npz.
defaults:
  - override /model: conv_field
  - override /solver: bosh3

data:
  path: null
  axes: null
  any_scale: null # true accepts a held-out part that seems to be in other units
  levels: 256
  random_shape: null # such as [3,32,32]: random pixels in place of a file, to size a run

task:
  _target_: node_train.tasks.image_flow.build
  data: ${data}
  conditional: false # whether the labels y are a condition
  block: 2
  kinetic: 0.01
  jacobian: 0.02
  tolerance: 1e-4 # of the adaptive solve that scores and samples
  validation: 0.05
  test: 0.1

steps: 1250
decay_steps: 1250
batch_size: 16
validate_every: 250
model:
  width: 32
  depth: 2
optimizer:
  learning_rate: 8e-3
solver:
  # On coarse fixed steps, a flow learns to raise its likelihood through the solver's error.
  rtol: 2e-2
  atol: 2e-2
  max_steps: 64
