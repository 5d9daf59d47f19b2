"""GET /v1/models and /v1/models/{name}."""

from typing import Annotated

from fastapi import APIRouter, Depends, Path, Request, Response

from stapes.server import openapi
from stapes.server.protocol.base import MODEL_DESCRIPTION
from stapes.server.protocol.models import ModelCard, ModelList
from stapes.server.query import refuse_query
from stapes.server.registry import ModelEntry
from stapes.server.responses import json_response
from stapes.server.state import state_of

router = APIRouter(tags=["Models"], dependencies=[Depends(refuse_query)])


@router.get(
    "/v1/models",
    openapi_extra=openapi.operation("A card for each name.", openapi.json_content(ModelList), errors=(400,)),
)
async def list_models(request: Request) -> Response:
    """Lists the served names."""
    cards = [_card(model, name) for model in state_of(request).registry.entries for name in model.names]
    return json_response(ModelList(object="list", data=cards))


@router.get(
    "/v1/models/{name:path}",
    openapi_extra=openapi.operation("The model's card.", openapi.json_content(ModelCard), errors=(400, 404)),
)
async def retrieve_model(
    request: Request, name: Annotated[str, Path(description=MODEL_DESCRIPTION)]
) -> Response:
    """Describes the model that a name stands for."""
    return json_response(_card(state_of(request).registry.get(name), name))


def _card(model: ModelEntry, name: str) -> ModelCard:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": "stapes",
        "root": model.settings.model,
        "parent": None,
        "max_model_len": model.loaded.engine.info.max_model_len if model.loaded else None,
        "language": model.language,
        "permission": [],
    }
