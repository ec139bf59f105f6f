_target_: node_train.zoo.mlp_field
width: 64
depth: 2
timed: true
