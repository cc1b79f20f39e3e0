# Goes with model=vision.
_target_: lightning_distrain.app.vision.FashionMNISTData
path: /usr/share/datasets/fashion-mnist
batch_size: 64
num_workers: 0 # processes that load batches
