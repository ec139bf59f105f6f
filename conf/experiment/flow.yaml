# @package _global_
# A continuous normalising flow, on a table (data.path) or else a toy density.
data:
  toy: mixture # or moons, circles
  path: null
  columns: null
  decimal: null

task:
  _target_: node_train.tasks.flow.build
  data: ${data}
  divergence: exact # or hutchinson, sparse
  kinetic: 0.0
  jacobian: 0.0
  hamilton_jacobi: 0.0
  validation: 0.1
  test: 0.2

steps: 1200
decay_steps: 1200
batch_size: 128
validate_every: 250
optimizer:
  learning_rate: 1e-2
solver:
  atol: 1e-4
  max_steps: 512
