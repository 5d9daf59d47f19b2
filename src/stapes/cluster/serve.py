"""The HTTP application as a Ray Serve deployment."""

import logging
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import Receive, Scope, Send

from stapes.cluster.connection import cluster_address, connected
from stapes.cluster.ray_compat import stapes_error_in
from stapes.cluster.workers import WorkerSpec, check_settings, open_worker, plan_workers
from stapes.config.engine import EngineSettings
from stapes.config.limits import flag_of
from stapes.config.server import ServerOptions
from stapes.errors import StapesError, StartupError
from stapes.server.app import create_app
from stapes.server.launcher import bind

log = logging.getLogger(__name__)

_NAME = "stapes"
_PROXY_TLS_OPTIONS = ("ssl_certfile", "ssl_keyfile")
_POLL_SECONDS = 10  # between checks that the application has not been deleted
_UNLIMITED = 10**6  # Ray takes no infinite limits.
# The autoscaler averages the load over this time, and adds a worker once the average has been high for the
# delay. Shorter times follow the load sooner, and start more workers for a mere burst.
_LOOK_BACK_SECONDS, _UPSCALE_DELAY_SECONDS = 15, 5


@dataclass(frozen=True)
class Scaling:
    """The size of a worker, and the range within which Ray Serve scales their number."""

    cpus_per_worker: int | None = None
    min_workers: int = 1
    max_workers: int | None = None  # None for as many as fit


class _Application:
    """Our ASGI application, with Ray's lifespan events routed past the middleware."""

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self._app.router if scope["type"] == "lifespan" else self._app)(scope, receive, send)


class Stapes:
    """One Ray Serve replica. The class's name is the deployment's name in a Serve config."""

    async def __init__(self, spec: WorkerSpec, options: ServerOptions) -> None:  # type: ignore[misc]
        self._options, self._stack = options, AsyncExitStack()
        self._state = await self._stack.enter_async_context(open_worker(spec, options))

    def __serve_build_asgi_app__(self) -> _Application:
        return _Application(create_app(self._state, self._options))

    async def check_health(self) -> None:
        """Fail only if the engine has given up. During a restart, the replica keeps its requests."""
        self._state.registry.default.engine.check_running()

    async def __del__(self) -> None:
        await self._stack.aclose()


def application(
    settings: EngineSettings, options: ServerOptions, scaling: Scaling, *, may_grow: bool = True
) -> Any:
    """Build the Ray Serve application. `may_grow` says whether the cluster can add nodes."""
    from ray import serve

    for name in ("data_dir", "wyoming_port"):
        if getattr(options, name) is not None:
            raise StartupError(f"{flag_of(name)} needs a server of its own, without Ray")
    # Even with `min_workers` 0, a cluster that cannot grow must have room for one.
    min_workers = scaling.min_workers if may_grow else max(scaling.min_workers, 1)
    spec = plan_workers(settings, scaling.cpus_per_worker, min_workers, may_grow=may_grow)
    limits = options.limits
    deployment = serve.deployment(
        serve.ingress()(Stapes),
        ray_actor_options={"num_cpus": spec.cpus, "num_gpus": spec.gpus},
        # Twice our own limit, so that our server refuses the excess instead of Ray, and health checks get
        # through.
        max_ongoing_requests=int(min(2 * max(limits.max_num_queued_reqs, 1), _UNLIMITED)),
        graceful_shutdown_timeout_s=min(limits.shutdown_timeout, _UNLIMITED),
        logging_config={"enable_access_log": False},
        autoscaling_config={
            "min_replicas": scaling.min_workers,
            "max_replicas": scaling.max_workers or max(spec.num_fitting, scaling.min_workers, 1),
            "target_ongoing_requests": spec.target_concurrency,
            "look_back_period_s": _LOOK_BACK_SECONDS,
            "upscale_delay_s": _UPSCALE_DELAY_SECONDS,
        },
    )
    return deployment.bind(spec, replace(options, names=options.names or (settings.model,)))


def run_on_ray(
    settings: EngineSettings, options: ServerOptions, scaling: Scaling, address: str | None
) -> None:
    """Serve until interrupted. Then running requests finish, and the deployment is taken down."""
    if unsupported := options.tls.keys() - _PROXY_TLS_OPTIONS:
        flag = flag_of(min(unsupported))
        raise StartupError(f"Ray's proxy has nothing like {flag}; put a proxy that has before it")
    if not options.port:
        raise StartupError("Ray's proxy needs a port other than 0")
    check_settings(settings)
    if (address := cluster_address(address)) is None:
        bind(options.host, options.port).close()
    with suppress(KeyboardInterrupt), connected(address):
        from ray import serve

        logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
        # Proxies that are already running would keep their address and certificate, whatever we asked for.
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
            time.sleep(_POLL_SECONDS)
        raise StapesError("the application has been deleted from the cluster")
    log.info("Waiting for running requests; another Ctrl-C does not wait")
    serve.delete(_NAME)
