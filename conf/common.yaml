# Defaults live in Python (sepkit/cli/config.py and the methods' dataclasses), not here.
hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  callbacks:
    ranking:
      _target_: sepkit.cli.launch.Ranking
