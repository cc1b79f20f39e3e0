_target_: lightning.pytorch.trainer.Trainer
default_root_dir: ${output_dir}
max_epochs: 2
accelerator: cpu
devices: 1
