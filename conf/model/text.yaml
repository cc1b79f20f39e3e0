_target_: lightning_distrain.app.text.ByteTransformer
layers: 3
width: 192
heads: 4
context: ${oc.select:data.context,64}
lr: 2e-3
