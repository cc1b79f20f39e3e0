# Every field of DistributedConfig can be set here or on the command line.
defaults:
  - distrain
  - _self_
  - preset: null
  - compressor: null

gradient_compression: true
warmup_steps: 30
