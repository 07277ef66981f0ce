import numpy as np

# The chi-square that chance exceeds once in 1,000 times, by the degrees of freedom.
CHI_SQUARE_LIMITS = [0, 10.83, 13.82, 16.27, 18.47, 20.52, 22.46, 24.32, 26.12]


def follows(counts, weights):
    """Whether draws with these counts may come from a distribution with these weights."""
    counts = np.asarray(counts)
    expected = counts.sum() * np.array(weights) / np.sum(weights)
    possible = expected > 0
    if counts[~possible].any():
        return False
    chi_square = np.sum((counts - expected)[possible] ** 2 / expected[possible])
    return chi_square <= CHI_SQUARE_LIMITS[possible.sum() - 1]
