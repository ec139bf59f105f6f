_target_: optax.sgd
learning_rate: 1e-2
momentum: 0.9
