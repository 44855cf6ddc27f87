"""Persist studies and trainings in an MLflow store. Only this package imports MLflow."""

import logging
import os

# MLflow reads these variables on import. Printed run URLs would expose a URI's password.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
# Suppress MLflow's store creation logs, and the traceback logged before raising an error.
logging.getLogger("mlflow.store.db.utils").addFilter(
    lambda record: record.levelno == logging.WARNING
)
