defaults:
  - _self_
  - trainer: default

given: ???
is_sweep: false
output_dir: ${hydra:runtime.output_dir}
checkpoint:
  _target_: lightning.pytorch.callbacks.ModelCheckpoint
  dirpath: ${output_dir}/checkpoints
logger:
  _target_: lightning.pytorch.loggers.CSVLogger
  save_dir: ${output_dir}
  name: csv

hydra:
  run:
    dir: logs/${now:%H-%M-%S-%f}
  sweep:
    dir: logs
