solver:
  _target_: diffrax.Midpoint
dt: 0.1
rtol: 1e-4
atol: 1e-6
max_steps: 4096
bfloat16: null
