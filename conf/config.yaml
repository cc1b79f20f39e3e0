defaults:
  - distributed: default
  - data: text
  - model: text
  - trainer: default
  - _self_

seed: 0
resume_from: null # a checkpoint

hydra:
  job:
    name: train
    chdir: false
  run:
    # Microseconds, so that jobs started together get a folder each.
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: multirun/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  job_logging:
    handlers:
      console:
        formatter: plain
    formatters:
      plain:
        format: "%(message)s"
  help:
    app_name: distrain-train
