"""The sampling fields that transcription, chat and completions share."""

from typing import Annotated

from pydantic import Field

from stapes.config.validation import Range, Schema

Temperature = Annotated[float, Range(0, 2)]


class SamplingFields(Schema):
    """How tokens are drawn. The engine gets these as a `Sampling`."""

    temperature: Temperature = Field(0.0, description="how random the draws are; 0 takes the likeliest token")
    top_p: Annotated[float, Range(0, 1, exclusive=True)] = Field(
        1.0, description="draw from the likeliest tokens whose probabilities add up to this"
    )
    min_p: Annotated[float, Range(0, 1)] = Field(
        0.0, description="leave out tokens below this share of the likeliest one's probability"
    )
    repetition_penalty: Annotated[float, Range(0, 100, exclusive=True)] = Field(
        1.0, description="above 1 discourages tokens that have occurred"
    )
    frequency_penalty: Annotated[float, Range(-2, 2)] = Field(
        0.0, description="taken off a token's logit for each time that it was generated"
    )
    presence_penalty: Annotated[float, Range(-2, 2)] = Field(
        0.0, description="taken off a token's logit once it has been generated"
    )
    top_k: Annotated[int, Range(-1, 2**31)] = Field(
        0, description="draw from this many of the likeliest tokens; 0 and -1 keep all"
    )
    seed: Annotated[int, Range(-(2**63), 2**63 - 1)] | None = Field(
        None, description="makes random draws repeatable"
    )
