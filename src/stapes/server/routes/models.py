"""GET /v1/models and /v1/models/{name}."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from stapes.server import openapi
from stapes.server.protocol.base import MODEL_DESCRIPTION
from stapes.server.protocol.models import ModelCard, ModelList
from stapes.server.query import refuse_query
from stapes.server.registry import ModelEntry, ModelRegistry
from stapes.server.responses import json_response
from stapes.server.state import state_of
from stapes.utils.languages import LANGUAGE_NAMES

router = APIRouter(tags=["Models"], dependencies=[Depends(refuse_query)])


@router.get(
    "/v1/models",
    openapi_extra=openapi.operation("A card for each name.", openapi.json_content(ModelList), errors=(400,)),
)
async def list_models(request: Request) -> Response:
    """Lists the served names."""
    registry = state_of(request).registry
    cards = [await _card(registry, model, name) for model in registry.entries for name in model.names]
    return json_response(ModelList(object="list", data=cards))


@router.get(
    "/v1/models/{name:path}",
    openapi_extra=openapi.operation("The model's card.", openapi.json_content(ModelCard), errors=(400, 404)),
)
async def retrieve_model(
    request: Request, name: Annotated[str, Path(description=MODEL_DESCRIPTION)]
) -> Response:
    """Describes the model that a name stands for."""
    registry = state_of(request).registry
    return json_response(await _card(registry, registry.get(name), name))


async def _card(registry: ModelRegistry, model: ModelEntry, name: str) -> ModelCard:
    abilities = await asyncio.to_thread(model.abilities, registry.default.engine)
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "stapes",
        "root": model.settings.model,
        "parent": None,
        "max_model_len": model.loaded.engine.info.max_model_len if model.loaded else None,
        "language": model.language,
        "languages": [{"code": code, "name": LANGUAGE_NAMES.get(code, code)} for code in abilities.languages],
        "can_translate": abilities.can_translate,
        "permission": [],
    }
