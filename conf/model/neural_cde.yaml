_target_: node_train.zoo.neural_cde
hidden: 32
width: 64
depth: 1
