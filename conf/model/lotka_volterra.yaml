_target_: node_train.zoo.known_field
equations:
  _target_: hydra.utils.get_method
  path: node_train.zoo.lotka_volterra
# First guesses: the prior means of Carpenter's Stan case study.
constants: {prey_birth: 1.0, predation: 0.05, predator_death: 1.0, predator_growth: 0.05}
width: 0 # of a learned term beside the equations; 0 for none
