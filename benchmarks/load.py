"""A closed loop of clients on the transcription route, through the client of `stapes bench serve`."""

import asyncio
from collections.abc import Sequence

from stapes.audio.manifest import Clip
from stapes.bench.client import Target
from stapes.bench.load import LoadOptions, Run, send_all
from stapes.bench.samples import Sample

FORM_FIELDS = {"temperature": "0", "response_format": "json"}


def send_clips(url: str, clips: Sequence[Clip], clients: int, fields: dict[str, str] | None = None) -> Run:
    """Send every clip once, as the file that it is. Not every peer can stream, so none is asked to."""
    target = Target(base_url=url, stream=False, fields=FORM_FIELDS | (fields or {}))
    samples = [Sample.from_clip(clip, as_wav=False) for clip in clips]

    async def run() -> Run:
        async with target.session() as http:
            return await send_all(http, target, samples, LoadOptions(concurrency=clients))

    return asyncio.run(run())
