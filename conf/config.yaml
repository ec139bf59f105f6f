# node-train train. docs/commands.md describes each key.
defaults:
  - base
  - _self_
  - model: mlp_field
  - solver: tsit5
  - optimizer: adam
  - experiment: digits

run_dir: null # a new folder under runs/
budget: auto
steps: 1000
batch_size: 32
seed: 0

clip: 1.0
warmup_steps: null
decay_steps: null
float64: false
matmul_precision: null # full float32 in adaptive solves; tensorfloat32 opts in to TF32
ema: null # such as 0.999: averaged weights are validated and saved
init_from: null # the run_dir of an earlier run, whose weights are the start
freeze: null # names of parts that are not trained, such as [lift,field.layers.0]

strategy: auto
checkpoints: null
splits: null # parts that the loss is cut into; "auto" for as few as fit
updates_per_call: null

resume: false
snapshot_every: 500
keep_snapshots: 3
validate_every: 100
patience: null
max_steps_ceiling: null
max_failures: 20

profile_steps: null
tensorboard: false
progress: true

devices: null
cores: null # on a CPU, all of them share each batch if that is faster
state_axis: null # such as -3: the devices share this axis of the state, and not the batch
hosts:
  coordinator: null # ADDRESS:PORT of host 0, or "auto" under Slurm
  count: null
  index: null
  timeout_s: 100
