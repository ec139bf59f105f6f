# One Euler step for each unit of time, which in experiment=trajectories is a frame.
solver:
  _target_: diffrax.Euler
dt: 1.0
rtol: 1e-4
atol: 1e-6
max_steps: 4096
bfloat16: null
