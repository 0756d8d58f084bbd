# Defaults live in Python (sepkit/cli/config.py and the methods' dataclasses), not here.
hydra:
  run:
    dir: ${oc.env:SEPKIT_LOGS,.}/outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: ${oc.env:SEPKIT_LOGS,.}/multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    sweep:
      _target_: sepkit.cli.sweeps.Sweep
