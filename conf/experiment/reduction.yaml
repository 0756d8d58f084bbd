# @package _global_
# train.py: the reduced-dictionary paper's learning and pruning, on frames of 64 samples at 8 kHz.
learner: lewicki
frame_s: 0.008
redundancy: 2
steps: 150
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      n_atoms: 100,150,300
