_target_: node_train.zoo.ot_potential
width: 64
depth: 1
