# Every field of DistributedConfig can be set here or on the command line.
defaults:
  - distrain
  - _self_
  - preset: null
  - compressor: null

gradient_compression: ${distrain.unless:${.auto_tune}} # true, unless auto_tune is to choose
warmup_steps: 30
