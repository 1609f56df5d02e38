# Any timm model, with its own size, crop, interpolation and normalisation. Needs the timm extra.
builder: timm
name: resnet18 # any of timm.list_models()
