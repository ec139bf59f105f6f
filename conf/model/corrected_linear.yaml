_target_: node_train.zoo.corrected_linear_field
width: null # chosen on the validation part; 0 for a linear model
depth: 1
