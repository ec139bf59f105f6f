_target_: node_train.zoo.residual_field
width: null # 24, or 16 in 3-D
depth: 4
kernel: null # 5 in 1-D, and otherwise 3
activation: silu
