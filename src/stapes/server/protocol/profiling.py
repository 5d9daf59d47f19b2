"""The body of /start_profile."""

from stapes.config.profiler_args import ProfileStartFields
from stapes.server.protocol.base import JsonRequest


class StartProfileRequest(JsonRequest, ProfileStartFields):
    """Settings for this one profile. The body may be empty."""
