"""A GPU's PCI address is the one name on which CUDA, NVML and nsys agree."""

import re


def slot(address: str) -> tuple[str, ...]:
    """For comparing. NVML writes 00000000:3B:00.0 where nsys writes 0000:3b:00.0."""
    return tuple(part.lstrip("0") for part in re.split(r"[:.]", address.lower()))
