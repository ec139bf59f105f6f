_target_: node_train.zoo.mlp_potential
width: 64
depth: 2
timed: true
