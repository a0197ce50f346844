"""The base class of messages and stored records."""

from typing import dataclass_transform

import msgspec


@dataclass_transform(frozen_default=True, field_specifiers=(msgspec.field,))
class Message(msgspec.Struct, frozen=True):
    """An immutable struct. Decoding ignores unknown fields, so a newer operator works with a running job."""
