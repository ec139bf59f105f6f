# @package _global_
# A noisy ideal spring. Compare the energy error with that of model=mlp_field model.timed=false.
defaults:
  - override /model: hamiltonian

task:
  _target_: node_train.tasks.simulated.oscillator
  damping: 0.0
  noise: 0.1
  duration: 3.0
  points: 30
  test_duration: 200.0

steps: 2000
decay_steps: 2000
