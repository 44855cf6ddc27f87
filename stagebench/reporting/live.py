"""The server of `stagebench ui`: the leaderboard routes, added to MLflow's own UI."""

import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, PlainTextResponse, Response
from starlette.routing import Route

from stagebench.errors import BadInput, Error, SkippedEntryWarning
from stagebench.reporting.leaderboard import Leaderboard
from stagebench.reporting.leaderboard_page import LivePageState, render_leaderboard_page
from stagebench.storage import families, server, view
from stagebench.storage.address import Address
from stagebench.storage.listing import Listing
from stagebench.storage.store import Store, translate_store_errors

ROUTE_PREFIX = "/stagebench"
_SANDBOX_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'"
"""The CSP of stored pages, which may be imported and share an origin with MLflow's API."""


def serve_ui(address: Address, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the UI until interrupted.

    If the store is a tracking server, link to that server's MLflow UI and start no local MLflow.
    """
    store = Store(address)
    if (experiment_id := store.get_experiment_id("studies")) is None:
        raise BadInput(f"there are no studies in {address}")
    with server.create_listening_socket(port) as listening_socket:
        port = listening_socket.getsockname()[1]
        remote_url = server.get_public_url(address)
        local_url = f"http://{server.HOST}:{port}"
        urls_text = (
            f"{local_url}{ROUTE_PREFIX}\n"
            f"MLflow: {remote_url or local_url}/{view.build_leaderboard_link(experiment_id)}"
        )
        if remote_url:
            host_middleware = Middleware(
                TrustedHostMiddleware, allowed_hosts=[server.HOST, "localhost"]
            )
            app = Starlette(
                routes=_PageHandlers(address, remote_url).routes, middleware=[host_middleware]
            )
            on_ready(urls_text)
            with suppress(KeyboardInterrupt):
                uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listening_socket])
            return
    server.run_mlflow(address, port, lambda: on_ready(urls_text))


def create_app() -> Any:
    """Return the ASGI app for `mlflow server --app-name stagebench`."""
    app, address = server.load_mlflow_app()
    app.router.routes[:0] = _PageHandlers(address, "").routes
    return app


class _PageHandlers:
    """The HTTP request handlers for the leaderboard and the stored reports."""

    def __init__(self, address: Address, mlflow_url: str) -> None:
        self._store = Store(address)
        self._mlflow_url = mlflow_url
        self._listing: Listing | None = None
        self._lock = threading.Lock()
        self.routes = [
            Route(ROUTE_PREFIX, self._handle_leaderboard),
            Route(ROUTE_PREFIX + "/{id}", self._handle_report),
        ]
        warnings.simplefilter("once", SkippedEntryWarning)
        with suppress(Error):
            self._refresh_listing()  # populate the cache for the first request

    def _refresh_listing(self) -> Listing:
        with self._lock, translate_store_errors(self._store.address):
            self._store.refresh_experiments()
            self._listing = Listing.from_store(self._store, self._listing)
            return self._listing

    def _handle_leaderboard(self, request: Request) -> Response:
        try:
            listing = self._refresh_listing()
        except Error as error:
            return PlainTextResponse(str(error), 503)
        run_url_by_id = {
            entry.id: f"{self._mlflow_url}/"
            + view.build_run_link(entry.experiment_id, entry.run.info.run_id)
            for entry in (*listing.studies, *listing.families, *listing.unfinished)
        }
        experiment_id = str(self._store.get_experiment_id("studies"))
        mlflow_table_url = f"{self._mlflow_url}/{view.build_leaderboard_link(experiment_id)}"
        view_params = {
            param_name: param_value
            for param_name, param_value in request.query_params.items()
            if param_name in ("sort", "find", "verdict")
        }
        page_html = render_leaderboard_page(
            Leaderboard.from_listing(listing),
            LivePageState(mlflow_table_url, run_url_by_id, **view_params),
        )
        return HTMLResponse(page_html, headers={"Cache-Control": "no-store"})

    def _handle_report(self, request: Request) -> Response:
        try:
            with translate_store_errors(self._store.address):
                page_html = families.find_study_or_family(
                    self._store, request.path_params["id"]
                ).html
        except Error as error:
            return PlainTextResponse(str(error), 404 if isinstance(error, BadInput) else 503)
        return HTMLResponse(page_html, headers={"Content-Security-Policy": _SANDBOX_POLICY})
