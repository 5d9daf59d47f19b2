"""GET /v1/models and /v1/models/{name}."""

from typing import Any

from fastapi import APIRouter, Depends, Request

from stapes.server.query import refuse_query
from stapes.server.registry import ServedModel
from stapes.server.state import state_of

router = APIRouter(dependencies=[Depends(refuse_query)])


@router.get("/v1/models")
async def list_models(request: Request) -> dict[str, Any]:
    cards = [_card(model, name) for model in state_of(request).registry for name in model.names]
    return {"object": "list", "data": cards}


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> dict[str, Any]:
    return _card(state_of(request).registry.get(name), name)


def _card(model: ServedModel, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "stapes",
        "root": model.path,
        "parent": None,
        "max_model_len": model.engine.info.max_model_len,
        "language": model.language,
        "permission": [],
    }
