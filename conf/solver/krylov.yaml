solver:
  _target_: node_train.solvers.KrylovKvaerno
dt: null
rtol: 1e-4
atol: 1e-6
max_steps: 4096
bfloat16: null
