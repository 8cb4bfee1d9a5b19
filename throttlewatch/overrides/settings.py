"""This part's keys in the settings file. Imports no server package, so that any install can check a file."""

from pydantic import BaseModel, IPvAnyNetwork


class OverrideSettings(BaseModel):
    never_block: list[IPvAnyNetwork] = []
    """Networks that are never blocked, and that no deny list names: your offices, partners, monitors and CDN."""
