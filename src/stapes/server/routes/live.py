"""The WebSocket routes."""

from fastapi import APIRouter, WebSocket

from stapes.server.routes.funasr import FunAsrCall
from stapes.server.routes.realtime import RealtimeCall
from stapes.server.state import Service


def live_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.websocket("/v1/realtime")
    async def realtime(socket: WebSocket) -> None:
        await RealtimeCall(service, socket).run()

    # FunASR's live server answers on any path, and its clients give none.
    @router.websocket("/ws")
    @router.websocket("/")
    async def funasr(socket: WebSocket) -> None:
        await FunAsrCall(service, socket).run()

    return router
