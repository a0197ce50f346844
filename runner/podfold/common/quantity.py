"""Parsing of sizes in the Kubernetes quantity format."""

import re
from decimal import Decimal

from podfold.common.errors import RefusedError

_BYTES_PER_UNIT = {"": 1, "k": 1000} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", start=1)
    for suffix, base in (("", 1000), ("i", 1024))
}
SIZE_PATTERN = r"^([0-9]+(?:\.[0-9]+)?)(k|[KMGT]i?)?$"


def parse_size(quantity: int | str) -> int:
    """Return the number of bytes in `quantity`, such as `64Mi`. Raise RefusedError if it is invalid."""
    match = re.match(SIZE_PATTERN, str(quantity))
    size = int(Decimal(match[1]) * _BYTES_PER_UNIT[match[2] or ""]) if match else 0
    if size < 1:
        raise RefusedError(
            f"{quantity!r} is not a size. Expected a positive number of bytes, or a number with a unit, "
            "such as 64Mi, 2Gi or 500M."
        )
    return size
