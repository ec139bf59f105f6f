_target_: optax.adam
learning_rate: 3e-3
