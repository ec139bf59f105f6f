_target_: node_train.zoo.unet_field
width: 16
depth: 2
