# node-train report: writes report.html into the folder of a run or a sweep.
defaults:
  - base
  - _self_

run_dir: null
