# Needs the mlflow extra.
mlflow:
  _target_: leanloop.trackers.mlflow.MLflow
  tracking_uri: null # null is MLFLOW_TRACKING_URI, or else MLflow's local default
  experiment_name: ${oc.env:MLFLOW_EXPERIMENT_NAME,leanloop}
  run_name: null # null is the run directory's name
