defaults:
  - ddp

strategy:
  _target_: lightning_distrain.DistrainStrategy
  max_grad_norm: 0.1
  timeouts:
    collective: 60
