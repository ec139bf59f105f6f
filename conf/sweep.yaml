# node-train sweep: a short run for each row.
defaults:
  - config
  - _self_

steps: 20
checkpoints: null # a list of counts, in place of budgets or beside them
budgets: null # from the minimum to where more stops helping
models: null
baseline: true
