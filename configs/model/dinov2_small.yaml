# A small ViT whose features suit a frozen body. Needs the timm extra.
builder: timm
name: ${if_own:model,densenet121,vit_small_patch14_dinov2.lvd142m} # a _target_ keeps its own
