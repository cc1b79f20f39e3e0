_target_: lightning_distrain.app.text.TextData
path: null # a text file or a folder; null is the source of Python's standard library
context: 64
batch_size: 8
num_workers: 0 # processes that load batches
