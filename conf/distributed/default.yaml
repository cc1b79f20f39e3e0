# Every field of DistributedConfig can be set here or on the command line.
defaults:
  - distrain
  - _self_
  - preset: null
  - compressor: null

# True, unless auto_tune is to choose or there is only one replica.
gradient_compression: ${distrain.default_compression:${.auto_tune},${.parallelism}}
warmup_steps: 30
