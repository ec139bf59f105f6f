# Doses at any rows, into an empty body: give 'data.doses=[COLUMN]'.
defaults:
  - oral_dose
  - _self_

initial: {path: node_train.zoo.known.empty_body}
dosed: [0]
