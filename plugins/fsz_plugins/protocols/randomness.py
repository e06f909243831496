"""Random draws for one task, which stay the same in every version of NumPy."""

import numpy as np


class Stream:
    """NumPy may change its distributions, but not its streams of raw bits."""

    def __init__(self, *seed: int) -> None:
        self.bits = np.random.PCG64(seed)

    def uniform(self, count: int) -> np.ndarray:
        """In [0, 1)."""
        return (self.bits.random_raw(count) >> np.uint64(11)) / 2.0**53

    def below(self, limit: int) -> int:
        return int(self.uniform(1)[0] * limit)

    def shuffled(self, count: int) -> np.ndarray:
        """The integers below `count`, in random order."""
        return self.bits.random_raw(count).argsort()
