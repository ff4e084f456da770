import numpy as np
import pytest

from cman_jax.main import main
from tests.support import command_runner


@pytest.fixture
def cli(capsys):
    return command_runner(main, capsys)


@pytest.fixture(scope="session")
def ring():
    """Draws noisy points on a circle in six dimensions. Its centre is where a Gaussian peaks."""

    def draw(count, seed, radius=1.0):
        random = np.random.default_rng(seed)
        angles, points = random.uniform(0, 2 * np.pi, count), random.normal(0, 0.05, (count, 6))
        points[:, :2] += radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        return points.astype(np.float32)

    return draw
