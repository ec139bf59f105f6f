# Goes with strategy=reversible.
solver:
  _target_: node_train.adjoints.Reversible
  solver:
    _target_: diffrax.Midpoint
  coupling: 0.999
dt: 0.01
rtol: 1e-4
atol: 1e-6
max_steps: 4096
bfloat16: null
