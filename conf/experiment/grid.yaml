# @package _global_
# Known diffusion and a learned reaction on a 256x256x2 periodic grid.
defaults:
  - override /model: reaction_diffusion

task:
  _target_: node_train.tasks.simulated.grid
  side: 256
  diffusion: 20.0
  samples: 2

steps: 100
batch_size: 1
optimizer:
  learning_rate: 1e-2
solver:
  max_steps: 1000
