solver:
  _target_: diffrax.Dopri5
dt: null
rtol: 1e-4
atol: 1e-6
max_steps: 4096
bfloat16: null
