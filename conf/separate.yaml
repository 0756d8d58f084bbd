defaults:
  - separate_keys
  - common
  - _self_
  - method: auto
  - solver: auto
  - device: auto
  - experiment: null
  - override hydra/job_logging: plain

hydra:
  job:
    name: separate
  callbacks:
    sweep:
      check: sepkit.cli.separate.check
      highest_first: true
  help:
    template: |
      Take a repeating sound out of recordings, or separate the talkers in a room or a panned mix.

        sepkit-separate                                            # a built-in example
        sepkit-separate input=bodycam.mp4 'known=[open.wav,loaded.wav]'
        sepkit-separate input=podcast.wav 'known_span=[12.0,14.5]' # the example is in the recording
        sepkit-separate input=field/                               # no example: find the pulse
        sepkit-separate input=mix.wav dictionaries=models/ mixing=mixing.csv
        sepkit-separate input=stereo.wav n_sources=3
        sepkit-separate -m method=pulse,sbmca scene.noise=0,0.1    # a sweep

      input         a file, a [list] or a folder of audio or video
      output        the folder for the results
      known         examples of the repeating sound: single pulses, or stretches of it alone
      known_span    [start,end] in seconds of such a stretch in the input
      events        a corrected events.csv, or Audacity labels: remove exactly these pulses
      dictionaries  model files from sepkit-train, one per source
      mixing        the channels x sources matrix of a panned mix, as a file or [[rows]]; estimated when absent
      n_sources     how many sources, or auto
      images        true gives each source on all channels, and not as one
      method        auto, pulse, sbmca, mca_dct, mca_identity, nnsc, svd, rpca, lowrank_sparse,
                    basis_pursuit or wiener; set its options as in method.sensitivity=3
      denoise       true moves broadband noise to residual.wav
      export        true also writes the background as the kind of file that went in; or name a stem
      reference     a folder of true stems, for scores
      start, end    a range in seconds; track picks a container's audio track
      device        auto, cpu, cuda or cuda:N
      cluster       a Dask scheduler's address, or local
      overwrite     true replaces results made with other settings

      Add --cfg job to a command to see every key and its value.
