_target_: node_train.zoo.driven_field
width: 64
depth: 2
