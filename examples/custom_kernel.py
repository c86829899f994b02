"""A kernel of your own: squared distances to 256 centres, for any number of points."""

import numpy as np

import kilnc
from kilnc import te


def distances_kernel(centres=256, width=64):
    n, k = te.size_var("n"), te.reduce_axis((0, width), name="k")
    x, c = te.placeholder((n, width), name="x"), te.placeholder((centres, width), name="c")
    distances = te.compute((n, centres), lambda i, j: te.sum((x[i, k] - c[j, k]) ** 2, axis=k))
    return kilnc.build([x, c, distances])


def main():
    random = np.random.default_rng(0)
    points, centres = random.random((1000, 64), np.float32), random.random((256, 64), np.float32)
    distances = np.empty((1000, 256), np.float32)
    distances_kernel()(points, centres, distances)
    expected = np.square(points[:, None] - centres).sum(axis=2)
    print(f"The largest difference from NumPy: {abs(distances - expected).max():.0e}")


if __name__ == "__main__":
    main()
