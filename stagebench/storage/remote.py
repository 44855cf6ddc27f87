"""Remote stores: fail fast on an invalid address, but retry during an outage."""

import os
import re
from typing import Any

from mlflow import MlflowClient

from stagebench.errors import BadInput
from stagebench.storage import schema
from stagebench.storage.address import Address

MAX_RETRIES = 3


class RetryingClient:
    """A client that retries on a dropped connection. MLflow retries a write only if unsent."""

    def __init__(self, client: MlflowClient) -> None:
        self._client = client

    def __getattr__(self, method_name: str) -> Any:
        client_method = getattr(self._client, method_name)

        def call_with_retries(*args: Any, **kwargs: Any) -> Any:
            for _ in range(MAX_RETRIES):
                try:
                    return client_method(*args, **kwargs)
                except Exception as error:
                    if not re.search("Connection (broken|aborted|reset)", str(error)):
                        raise
            return client_method(*args, **kwargs)

        return call_with_retries


def require_reachable(address: Address) -> None:
    """Raise after a short timeout if the store at `address` is unreachable.

    By default MLflow retries for minutes, which is appropriate only during an outage.
    """
    if address.uri.startswith(("http:", "https:")):
        fail_fast_settings = {
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
            "MLFLOW_HTTP_REQUEST_TIMEOUT": "4",
        }
        original_environment = dict(os.environ)
        os.environ.update(fail_fast_settings)
        try:
            MlflowClient(address.uri).search_experiments(max_results=1)
        finally:
            for variable_name in fail_fast_settings:
                del os.environ[variable_name]
            os.environ.update(original_environment)
    elif address.uri.startswith(("postgresql", "mysql", "mssql")):
        try:
            schema.require_current_schema(address)
        except ImportError as error:
            raise BadInput(f"the store {address} needs a database driver: {error}") from None
