_target_: optax.adamw
learning_rate: 3e-3
weight_decay: 1e-2
