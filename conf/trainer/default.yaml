# Arguments of lightning.Trainer. Add any other with a plus: +trainer.fast_dev_run=true
accelerator: cpu
devices: auto
num_nodes: 1
precision: 32-true
max_steps: 600
max_epochs: null
val_check_interval: 200
check_val_every_n_epoch: null
num_sanity_val_steps: 0
log_every_n_steps: 10
gradient_clip_val: null
accumulate_grad_batches: 1
enable_checkpointing: true
enable_progress_bar: true
enable_model_summary: false
