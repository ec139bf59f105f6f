# node-train evaluate: scores a run. Each key that is not typed keeps its value from training.
defaults:
  - base
  - _self_
  - optional solver: null

run_dir: null
snapshot: null # a step number, or a file in run_dir/snapshots; by default the run's best model
output: null # a new folder for the tables and pictures with which training ends
trust: null # your own code that the run may name, such as [my_task]
budget: auto
batch_size: null # the most samples that are scored at once
data:
  path: null
  variables: null
  axes: null
  group: null
  frames_per_day: null
  any_scale: null
task:
  lead: null
solver:
  dt: null
  rtol: null
  atol: null
  max_steps: null
  bfloat16: null
