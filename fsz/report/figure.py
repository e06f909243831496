"""The contract of a figure plugin."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from matplotlib.figure import Figure as Canvas


class Figure:
    """Drawn once for each dataset of a report, from the best run that stored what it `needs`."""

    title: str = ""
    caption: str = ""
    needs: tuple[str, ...] = ()
    """Names of arrays that a part's `exhibit` returned. `support` holds that task's images."""

    def draw(self, canvas: "Canvas", exhibits: "dict[str, np.ndarray]") -> None:
        raise NotImplementedError
