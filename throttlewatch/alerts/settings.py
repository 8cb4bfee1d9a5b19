"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

from pydantic import BaseModel


class AlertSettings(BaseModel):
    pass
