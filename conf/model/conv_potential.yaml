_target_: node_train.zoo.conv_potential
width: 16
depth: 2
