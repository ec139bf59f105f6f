# @package _global_
# A surrogate of a field on a grid. Give data.path=FILE; docs/surrogates.md describes each key.
defaults:
  - override /model: residual_field
  - override /solver: frame

data:
  path: null
  variables: null # the arrays of a NetCDF, HDF5 or Zarr file, such as [u,v]
  axes: null # such as ntxc: n runs, t times, c channels, and x, y and z for the grid
  group: null
  frames_per_day: null # for a file without dates, whose runs begin at midnight
  any_scale: null # true accepts a held-out part that seems to be in other units

task:
  _target_: node_train.tasks.trajectories.build
  data: ${data}
  horizon: 4 # the frames that a training window predicts in the end
  grow_steps: ${decay_steps}
  lead: null # the frames of a scored rollout: a whole run, or 24 of a long record
  periodic: null # true, false or a list with one for each axis; null goes by the data
  time_of_day: null # null reads it if the file has dates less than a day apart
  validation: 0.1
  test: 0.2

steps: 6000
decay_steps: 6000
warmup_steps: 100
batch_size: 16
validate_every: 250
optimizer:
  learning_rate: 5e-3
