# @package _global_
# separate.py: the semi-blind MCA paper's Table I, on its fixed grid and with automatic penalties.
scene:
  kind: paper
method:
  grid: true
  first_shift: 3
denoise: true
defaults:
  - override /method: sbmca
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: sbmca,mca_dct,mca_identity,nnsc
      scene.noise: 0,0.1
