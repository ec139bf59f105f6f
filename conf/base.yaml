# What every verb shares: Hydra itself writes nothing into a run's folder.
defaults:
  - override /hydra/job_logging: none
  - override /hydra/hydra_logging: none
  - _self_

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/${now:%Y-%m-%d_%H-%M-%S}
  job:
    chdir: false
  help:
    app_name: node-train
