# @package _global_
# With --multirun, sends each job to Slurm. Needs the `slurm` extra.
defaults:
  - /hydra/launcher/submitit_slurm@hydra.launcher
  - _self_

# A job that is pre-empted or runs out of time is requeued, and continues from its last snapshot.
resume: true

hydra:
  launcher:
    gpus_per_node: 1
    cpus_per_task: 4
    timeout_min: 240
    max_num_timeout: 100
