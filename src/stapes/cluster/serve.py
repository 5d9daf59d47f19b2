"""The HTTP application as a Ray Serve deployment."""

import logging
import re
import signal
import threading
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from starlette.types import Receive, Scope, Send

from stapes.cluster.connection import connected
from stapes.cluster.workers import Claim, claim_for, running_service
from stapes.errors import StartupError
from stapes.limits import flag_of
from stapes.server.app import create_app
from stapes.server.options import ServerOptions
from stapes.settings import EngineSettings

log = logging.getLogger(__name__)

_NAME = "stapes"
_TLS_OF_RAYS_PROXY = ("ssl_certfile", "ssl_keyfile")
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
    async def __init__(self, claim: Claim, options: ServerOptions) -> None:  # type: ignore[misc]
        self._options, self._stack = options, AsyncExitStack()
        self._service = await self._stack.enter_async_context(running_service(claim, options))

    def __serve_build_asgi_app__(self) -> _Application:
        return _Application(create_app(self._service, self._options))

    async def check_health(self) -> None:
        """An engine that is being restarted keeps its worker, and so its requests."""
        self._service.transcriber.engine.check_running()

    async def __del__(self) -> None:
        await self._stack.aclose()


def application(settings: EngineSettings, options: ServerOptions, scaling: Scaling) -> Any:
    from ray import serve

    claim, limits = claim_for(settings, scaling.cpus_per_worker), options.limits
    if claim.fitting < scaling.min_workers:
        log.warning("The cluster has room for %d workers now; the rest wait for it to grow", claim.fitting)
    deployment = serve.deployment(
        serve.ingress()(Stapes),
        ray_actor_options={"num_cpus": claim.cpus, "num_gpus": claim.gpus},
        # Twice our limit, so that it is we who refuse, and health checks get through.
        max_ongoing_requests=int(min(2 * max(limits.max_num_queued_reqs, 1), _NEARLY_ENDLESS)),
        graceful_shutdown_timeout_s=min(limits.shutdown_timeout, _NEARLY_ENDLESS),
        logging_config={"enable_access_log": False},
        autoscaling_config={
            "min_replicas": scaling.min_workers,
            "max_replicas": scaling.max_workers or max(claim.fitting, scaling.min_workers, 1),
            "target_ongoing_requests": claim.busy_at,
            "look_back_period_s": 15,
            "upscale_delay_s": 5,
        },
    )
    return deployment.bind(claim, replace(options, names=options.names or (settings.model,)))


def run_on_ray(
    settings: EngineSettings, options: ServerOptions, scaling: Scaling, address: str | None
) -> None:
    """Until it is interrupted. Then running requests finish, and the deployment is taken down."""
    for name in options.tls.keys() - _TLS_OF_RAYS_PROXY:
        raise StartupError(f"Ray's proxy has nothing like {flag_of(name)}; put a proxy that has before it")
    if not options.port:
        raise StartupError("Ray's proxy needs a port other than 0")
    with connected(address):
        from ray import serve

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        app = application(settings, options, scaling)
        try:
            with suppress(KeyboardInterrupt):
                listening = {"host": options.host, "port": options.port, "root_path": options.root_path}
                serve.start(proxy_location="EveryNode", http_options=listening | options.tls)
                serve.run(app, name=_NAME)
                log.info("Ready at %s", options.url(options.host, options.port))
                threading.Event().wait()
        except (RuntimeError, serve.exceptions.RayServeException) as error:
            ours = re.findall(r"^stapes\.errors\.\w+: (.*)", str(error), re.MULTILINE)
            raise StartupError(ours[-1] if ours else f"Ray Serve cannot start: {error}") from None
        finally:
            serve.delete(_NAME)
            if not serve.status().applications:
                serve.shutdown()
    log.info("Stopped")
