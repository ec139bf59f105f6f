# node-train plan: a dry run of the same config.
defaults:
  - config
  - _self_

target: null # h100, h200, a100, or the path of a target.txt
largest_batch: true # also find the largest batch_size that fits
time: false # also time the step, on the CPU and on a GPU if there is one
