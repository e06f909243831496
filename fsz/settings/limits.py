"""Generous bounds for counts, so that a slip of the keyboard is refused and not waited for."""

from typing import Annotated

from pydantic import Field

Count = Annotated[int, Field(ge=1, le=1_000_000)]
"""Of images, episodes, neighbours and the like."""
Repeats = Annotated[int, Field(ge=0, le=100_000)]
"""Of an inner loop."""
Width = Annotated[int, Field(ge=1, le=4096)]
"""Of a layer."""
Steps = Annotated[int, Field(ge=0, le=1_000_000_000)]
"""Of a stage of training."""
