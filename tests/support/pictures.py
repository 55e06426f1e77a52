"""Small images for the commands to read."""

import numpy as np
from PIL import Image


def grey_as(mode):
    if mode == "I;16":
        return Image.fromarray(np.full((8, 12), 102 * 257, np.uint16))
    return Image.new("RGB", (12, 8), (102,) * 3).convert(mode)
