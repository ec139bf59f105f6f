_target_: node_train.zoo.known_field
equations:
  _target_: hydra.utils.get_method
  path: node_train.zoo.cascaded_tanks
# First guesses, in volts and seconds.
constants:
  pump: 0.05
  upper_drain: 0.05
  lower_fill: 0.05
  lower_drain: 0.06
  lower_linear: 0.005
  spill: 1.0
  upper_full: 10.0
  lower_full: 10.0
width: 0 # of a learned term beside the equations; 0 for none
