_target_: node_train.zoo.conv_field
width: 16
depth: 1
