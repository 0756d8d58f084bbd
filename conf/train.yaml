defaults:
  - train_keys
  - common
  - _self_
  - solver: auto
  - device: auto
  - experiment: null
  - override hydra/job_logging: plain

hydra:
  job:
    name: train
  callbacks:
    sweep:
      check: sepkit.cli.train.check
      highest_first: false
  help:
    template: |
      Learn a source's dictionaries, for sepkit-separate's key `dictionaries`.

        sepkit-train                                               # a built-in example
        sepkit-train input=alice/ output=models/alice.safetensors
        sepkit-train task=finetune dictionaries=models/ 'input=[alice/,bob/]' output=tuned/
        sepkit-train task=templates input=ticks.wav output=clock.safetensors
        sepkit-train -m input=alice/ learner=online,lewicki n_atoms=150,300

      input      one source's audio: a file, a [list] or a folder
      output     the .safetensors file to write; a folder for task=finetune
      task       source, finetune (several models together) or templates (for `known`)
      learner    online or lewicki
      n_atoms    the size after pruning, or auto for the knee of the error curve
      device     auto, cpu, cuda or cuda:N
      overwrite  true replaces a model made from other audio or settings

      An interrupted run resumes. Add --cfg job to a command to see every key and its value.
