"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field

from throttlewatch.config.durations import parse_seconds

DEFAULT_PROBE_SECONDS = 10


class HealthSettings(BaseModel):
    # At the longest, a stall is still reported within three minutes.
    probe_every: Annotated[float, BeforeValidator(parse_seconds), Field(ge=0.5, le=15)] = DEFAULT_PROBE_SECONDS
    """Seconds."""
