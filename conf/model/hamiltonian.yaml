_target_: node_train.zoo.hamiltonian_field
width: 64
depth: 2
damped: false
