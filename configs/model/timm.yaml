# Any timm model, with its own normalisation. Needs the timm extra.
builder: timm
name: resnet18 # any of timm.list_models()
