_target_: node_train.zoo.second_order_field
width: 64
depth: 2
