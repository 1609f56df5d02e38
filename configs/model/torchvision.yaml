# Any of torchvision's classifiers.
builder: torchvision
name: resnet18 # any of torchvision.models.list_models(torchvision.models)
