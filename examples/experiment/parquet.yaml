# @package _global_
# Hugging Face tables with an `image` and a `label` column. Needs `pip install datasets`.
folder: ??? # holds train.parquet and val.parquet
data:
  datasets:
    train:
      _target_: datasets.Dataset.from_parquet
      path_or_paths: ${folder}/train.parquet
    val:
      _target_: datasets.Dataset.from_parquet
      path_or_paths: ${folder}/val.parquet
