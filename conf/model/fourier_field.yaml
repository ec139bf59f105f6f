_target_: node_train.zoo.fourier_field
width: 16
depth: 4
modes: 12
activation: gelu
