solver:
  _target_: diffrax.Tsit5
dt: null # a fixed step, in place of the tolerances
rtol: 1e-4
atol: 1e-6
max_steps: 4096
bfloat16: null
