# @package _global_
# A damped oscillator, learned from simulated trajectories.
task:
  _target_: node_train.tasks.simulated.oscillator
  damping: 0.1
  noise: 0.0
  duration: 5.0
  points: 21
  test_duration: 10.0

decay_steps: 1000
