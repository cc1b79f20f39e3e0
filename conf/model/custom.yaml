# Your own LightningModule: model=custom model._target_=my_module.Net +model.width=64
_target_: ???
