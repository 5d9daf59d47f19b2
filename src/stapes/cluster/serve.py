"""The HTTP application as a Ray Serve deployment."""

import logging
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import Receive, Scope, Send

from stapes.cluster.connection import cluster_address, connected
from stapes.cluster.ray_compat import stapes_error_in
from stapes.cluster.workers import WorkerSpec, check_settings, plan_workers, running_service
from stapes.config.engine import EngineSettings
from stapes.config.limits import flag_of
from stapes.config.server import ServerOptions
from stapes.errors import StapesError, StartupError
from stapes.server.app import create_app
from stapes.server.launcher import bind

log = logging.getLogger(__name__)

_NAME = "stapes"
_TLS_OF_RAYS_PROXY = ("ssl_certfile", "ssl_keyfile")
_LOOK_SECONDS = 10
_NEARLY_ENDLESS = 10**6  # Ray takes no infinite limits.


@dataclass(frozen=True)
class Scaling:
    cpus_per_worker: int | None = None
    min_workers: int = 1
    max_workers: int | None = None  # None for as many as fit


class _Application:
    """Ray sends lifespan events too, which our middleware has no use for."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app.router if scope["type"] == "lifespan" else self._app)(scope, receive, send)


class Stapes:
    async def __init__(self, spec: WorkerSpec, options: ServerOptions) -> None:  # type: ignore[misc]
        self._options, self._stack = options, AsyncExitStack()
        self._service = await self._stack.enter_async_context(running_service(spec, options))

    def __serve_build_asgi_app__(self) -> _Application:
        return _Application(create_app(self._service, self._options))

    async def check_health(self) -> None:
        """An engine that is being restarted keeps its worker, and so its requests."""
        self._service.registry.default.engine.check_running()

    async def __del__(self) -> None:
        await self._stack.aclose()


def application(
    settings: EngineSettings, options: ServerOptions, scaling: Scaling, *, may_grow: bool = True
) -> Any:
    from ray import serve

    spec = plan_workers(
        settings, scaling.cpus_per_worker, max(scaling.min_workers, not may_grow), may_grow=may_grow
    )
    limits = options.limits
    deployment = serve.deployment(
        serve.ingress()(Stapes),
        ray_actor_options={"num_cpus": spec.cpus, "num_gpus": spec.gpus},
        # Twice our limit, so that it is we who refuse, and health checks get through.
        max_ongoing_requests=int(min(2 * max(limits.max_num_queued_reqs, 1), _NEARLY_ENDLESS)),
        graceful_shutdown_timeout_s=min(limits.shutdown_timeout, _NEARLY_ENDLESS),
        logging_config={"enable_access_log": False},
        autoscaling_config={
            "min_replicas": scaling.min_workers,
            "max_replicas": scaling.max_workers or max(spec.fitting, scaling.min_workers, 1),
            "target_ongoing_requests": spec.busy_at,
            "look_back_period_s": 15,
            "upscale_delay_s": 5,
        },
    )
    return deployment.bind(spec, replace(options, names=options.names or (settings.model,)))


def run_on_ray(
    settings: EngineSettings, options: ServerOptions, scaling: Scaling, address: str | None
) -> None:
    """Until it is interrupted. Then running requests finish, and the deployment is taken down."""
    for name in options.tls.keys() - _TLS_OF_RAYS_PROXY:
        raise StartupError(f"Ray's proxy has nothing like {flag_of(name)}; put a proxy that has before it")
    if not options.port:
        raise StartupError("Ray's proxy needs a port other than 0")
    check_settings(settings)
    if (address := cluster_address(address)) is None:
        bind(options.host, options.port).close()
    with suppress(KeyboardInterrupt), connected(address):
        from ray import serve

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        # Its proxies would keep the address and the certificate that they have, whatever we asked for.
        if serve.status().proxies:
            raise StartupError(
                "Ray Serve is running on this cluster already; add stapes:ray_app to its config, or end it "
                "with `serve shutdown`"
            )
        app = application(settings, options, scaling, may_grow=address is not None)
        try:
            _deploy(app, options)
            _serve_until_interrupted(options)
        finally:
            if address is not None and serve.status().applications.keys() <= {_NAME}:
                serve.shutdown()
    log.info("Stopped")


def _deploy(app: Any, options: ServerOptions) -> None:
    from ray import serve

    try:
        listening = {"host": options.host, "port": options.port, "root_path": options.root_path}
        serve.start(proxy_location="EveryNode", http_options=listening | options.tls)
        serve.run(app, name=_NAME)
    except (RuntimeError, serve.exceptions.RayServeException) as error:
        failed = serve.status().applications.get(_NAME)
        deployments = failed.deployments.values() if failed else ()
        report = "\n".join([str(error), *(deployment.message for deployment in deployments)])
        message = stapes_error_in(report) or f"Ray Serve cannot start: {report.strip().splitlines()[-1]}"
        raise StartupError(message) from None


def _serve_until_interrupted(options: ServerOptions) -> None:
    from ray import serve

    log.info("Ready at %s", options.url(options.host, options.port))
    with suppress(KeyboardInterrupt):
        while _NAME in serve.status().applications:
            time.sleep(_LOOK_SECONDS)
        raise StapesError("the application has been deleted from the cluster")
    log.info("Waiting for running requests; another Ctrl-C does not wait")
    serve.delete(_NAME)
