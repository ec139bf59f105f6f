# node-train predict: simulates the series in a file. Data keys left null are those of training.
defaults:
  - base
  - _self_

run_dir: null
output: null
trust: null # your own code that the model may name, such as [my_equations]
data:
  path: null
  time: null
  dt: null
  observed: null
  inputs: null
  id: null
  time_format: null
  decimal: null
  doses: null
  encoding: null
  names: null
  missing: null
  sheet: null
  rows: null
  series: null
