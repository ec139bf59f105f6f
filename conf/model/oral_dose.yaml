# One dose at each series' first row, from its column Dose: give 'data.inputs=[Dose]'.
_target_: node_train.zoo.known_field
equations: {_target_: hydra.utils.get_method, path: node_train.zoo.known.oral_dose}
initial: {_target_: hydra.utils.get_method, path: node_train.zoo.known.dose_in_gut}
output: {_target_: hydra.utils.get_method, path: node_train.zoo.known.plasma_concentration}
states: 2
# First guesses, for hours and a dose for each kilogram.
constants: {absorption: 1.0, elimination: 0.1, volume: 1.0}
fixed: []
signed: []
dosed: []
width: 0 # of a learned term beside the equations; 0 for none
