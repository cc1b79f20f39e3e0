# Your own LightningDataModule: data=custom data._target_=my_module.Data +data.path=corpus
_target_: ???
