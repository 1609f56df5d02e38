# For a primary config of your own (--config-name, --config-path), which starts with
# defaults: [leanloop, _self_]
defaults:
  - config
