# @package _global_
# separate.py: drifting discharges from 20 dB under the speech to 20 dB over it.
scene:
  kind: stun
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      method: pulse,sbmca
      scene.level_db: -20,-10,0,10,20
