# With --multirun, sends each job to Slurm. Needs the `slurm` extra.
defaults:
  - submitit_slurm
  - _self_

gpus_per_node: 1
# Under Slurm, JAX gives each process one GPU.
tasks_per_node: ${oc.select:hydra.launcher.gpus_per_node,1}
cpus_per_task: 4
timeout_min: 240
# A job that runs out of time is requeued this often, and continues from its last snapshot.
max_num_timeout: 100
