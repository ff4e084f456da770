"""Trains the descriptor and the discriminator, and rebuilds the memory bank between epochs."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from operator import itemgetter
from pathlib import Path
from typing import cast

import jax
import numpy as np
from clu import parameter_overview
from ml_collections import ConfigDict

from anomaly_jax.data.feature_store import FeatureStore
from anomaly_jax.errors import UserError
from anomaly_jax.ops.precision import resolve_precision
from anomaly_jax.parallel import devices, hosts
from anomaly_jax.parallel.prefetch import prefetch
from anomaly_jax.system.progress import progress
from anomaly_jax.training.loop import Epoch, Loop
from rdcfa_jax.learned import grouping, stagewise
from rdcfa_jax.learned.bank import build_bank
from rdcfa_jax.learned.state import LearnedClass, LearnedShared, MemoryBank, Params
from rdcfa_jax.learned.step import Batch, TrainState, optimiser, train_step
from rdcfa_jax.network import RdCfa

log = logging.getLogger(__name__)


def build_network(config: ConfigDict, *, channels: int, classes: int) -> RdCfa:
    """Makes the Flax module that a config describes.

    Args:
        config: a config that trains by gradient descent.
        channels: the number of channels of all feature grids together.
        classes: the number of product classes.

    Returns:
        The module, whose parameters have the form of `LearnedShared.params`.
    """
    return RdCfa(
        features=max(1, channels // config.descriptor.gamma_d),
        classes=classes,
        latent=config.discriminator.latent if config.discriminator.enabled else None,
        extra_features=config.bank.extra_features,
        initial_radius=config.loss.radius if config.loss.learn_radius else None,
    )


class Trainer:
    """Trains RD-CFA on features that were computed in advance.

    Args:
        config: a config that trains by gradient descent.
        store: a record for each image, which holds its feature grids and then its embedding.
        members: for each class, the indices of the records to train on.
    """

    def __init__(self, config: ConfigDict, store: FeatureStore, members: list[np.ndarray]) -> None:
        self._config, self._store, self._members = config, store, members
        self._dtype = resolve_precision(config.precision)
        self._records = np.concatenate(members)
        self._labels = np.repeat(np.arange(len(members)), [len(records) for records in members])
        self._grid_shapes = store.shapes[:-1]
        self._group_means = self._group_patches()
        channels = sum(shape[-1] for shape in self._grid_shapes)
        self.network = build_network(config, channels=channels, classes=len(members))
        self.train_step = devices.pmap(partial(train_step, config=config, dtype=self._dtype))
        self.loop = Loop(self._read_batch, len(self._records), config.batch_size, seed=config.seed)

    def _reader(self, records: np.ndarray) -> grouping.ReadImages:
        return lambda: prefetch(lambda index: self._store[index][:-1], progress(records, "reading features"))

    def _read_batch(self, indices: np.ndarray) -> Batch:
        return Batch(self._store.read(self._records[indices])[:-1], self._labels[indices])

    def _group_patches(self) -> list[np.ndarray]:
        """For each bank, the mean input of the patches that each of its rows stands for."""
        config = self._config
        height, width, _ = self._grid_shapes[0]
        rows, needed = height * width // config.bank.gamma_c, config.loss.k + config.loss.j
        if rows < needed:
            raise UserError(
                f"config.bank.gamma_c is too large: the memory bank would have {rows} rows, "
                f"but loss.k + loss.j needs {needed}"
            )

        def group(records: np.ndarray) -> np.ndarray:
            if config.bank.grouping == "position":
                return grouping.by_position(self._reader(records), rows, config.seed)
            return grouping.by_appearance(self._reader(records), rows, config.seed, self._dtype)

        records_of_banks = self._members if config.bank.per_class else [self._records]
        means = hosts.map_over_hosts(partial(devices.map_over_devices, group), records_of_banks, block=1)
        return list(progress(means, "memory bank", len(records_of_banks), "class"))

    @cached_property
    def initial_state(self) -> TrainState:
        """The state before the first epoch. It depends only on the seed and the shapes."""
        stages = [jax.ShapeDtypeStruct((1, *shape), np.float32) for shape in self._grid_shapes]
        variables = self.network.lazy_init(jax.random.key(self._config.seed), stages)
        params = variables["params"]
        return TrainState(cast(Params, params), optimiser(self._config).init(params))

    def bank(self, state: TrainState) -> MemoryBank:
        """The banks, stacked on a first axis. They follow from the parameters, so no checkpoint has them."""
        options = self._config.bank
        # `options.update` would be the method that every ConfigDict has.
        source = state if options["update"] else self.initial_state
        build = partial(build_bank, jax.device_put(source.params), extra_features=options.extra_features)
        banks = [jax.device_get(build(means)) for means in self._group_means]
        return jax.tree.map(lambda *arrays: np.stack(arrays), *banks)

    def _plan_epoch(self, _number: int, fetch_state: Callable[[], TrainState]) -> Epoch:
        return Epoch(self.train_step, self.bank(fetch_state()))

    def _mean_input(self, records: np.ndarray) -> np.ndarray:
        return np.asarray(stagewise.mean_input(grouping.mean_stages(self._reader(records))))

    def run(self, checkpoints: Path | None) -> tuple[LearnedShared, list[LearnedClass]]:
        """Trains for all the epochs.

        Args:
            checkpoints: the folder to resume from and to save each epoch in, or None.

        Returns:
            The arrays that the classes share, and those of each class, after the last epoch.
        """
        start = self.initial_state
        log.info("%s", parameter_overview.get_parameter_overview(dict(start.params), include_stats=False))
        state = self.loop.run(start, self._plan_epoch, self._config.num_epochs, checkpoints)
        stacked = self.bank(state)
        banks = [jax.tree.map(itemgetter(index), stacked) for index in range(len(self._group_means))]
        mean_inputs = [self._mean_input(records) for records in self._members]
        if not self._config.bank.per_class:
            return LearnedShared(state.params, banks[0]), [LearnedClass(mean) for mean in mean_inputs]
        classes = [LearnedClass(mean, bank) for mean, bank in zip(mean_inputs, banks, strict=True)]
        return LearnedShared(state.params), classes
