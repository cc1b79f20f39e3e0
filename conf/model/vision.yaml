_target_: lightning_distrain.app.vision.ConvNet
hidden: 1024
lr: 0.05
