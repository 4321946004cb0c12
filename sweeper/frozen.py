"""The base of the immutable models: settings, records and manifests."""

from __future__ import annotations

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict

T = TypeVar("T", bound="Frozen")


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)

    def but(self: T, **changes: Any) -> T:
        """A copy with these fields changed. Pydantic's own copy would accept a misspelt name."""
        if unknown := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)}")
        return self.model_copy(update=changes)
