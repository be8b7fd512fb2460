"""How many of a group's rows are held out."""

import numpy as np

FEWEST_PER_SIDE = 2  # a group that cannot give training and held-out rows this many each is not split


def held_out_sizes(sizes: np.ndarray, test_size: float) -> np.ndarray:
    held = np.ceil(np.round(sizes * test_size, 9)).astype(np.int64)
    return np.where(np.minimum(held, sizes - held) < FEWEST_PER_SIDE, 0, held)
