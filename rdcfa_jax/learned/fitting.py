"""Trains the descriptor and the discriminator, rebuilding the bank between epochs."""

import logging
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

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
from rdcfa_jax.learned import grouping, network, step
from rdcfa_jax.learned.bank import Block, build_block

log = logging.getLogger(__name__)


class Trainer:
    """RD-CFA's training on cached features.

    Args:
        store: each record is an image's grids, followed by its embedding.
        members: for each class, the records to train on.
    """

    def __init__(self, config: ConfigDict, store: FeatureStore, members: list[np.ndarray]) -> None:
        self._config, self._store, self._members = config, store, members
        self._dtype = resolve_precision(config.precision)
        self._records = np.concatenate(members)
        self._labels = np.repeat(np.arange(len(members)), [len(x) for x in members])
        (height, width, _), *_ = store.shapes
        rows = height * width // config.bank.gamma_c
        if rows < config.loss.k + config.loss.j:
            raise UserError("config.bank.gamma_c leaves the bank fewer rows than loss.k + loss.j")
        blocks = members if config.bank.per_class else [self._records]
        means = hosts.map_over_hosts(
            partial(devices.map_over_devices, partial(self._group, rows=rows)), blocks, 1
        )
        self._means = list(progress(means, "memory bank", len(blocks), "class"))
        self.train_step = devices.pmap(partial(step.train_step, config, self._dtype))
        self.loop = Loop(self._batch, len(self._records), config.batch_size, config.seed)

    def _images(self, records: np.ndarray) -> grouping.Images:
        return lambda: prefetch(lambda index: self._store[index][:-1], progress(records, "reading features"))

    def _group(self, records: np.ndarray, rows: int) -> np.ndarray:
        if self._config.bank.grouping == "position":
            return grouping.by_position(self._images(records), rows, self._config.seed)
        return grouping.by_appearance(self._images(records), rows, self._config.seed, self._dtype)

    def _batch(self, indices: np.ndarray) -> step.Batch:
        return step.Batch(self._store.read(self._records[indices])[:-1], self._labels[indices])

    @cached_property
    def initial_state(self) -> step.State:
        config, features = self._config, sum(shape[-1] for shape in self._store.shapes[:-1])
        width = max(1, features // config.descriptor.gamma_d)
        latent = config.discriminator.latent
        key = jax.random.key(config.seed)
        params = network.init_params(
            key, features, width, latent * config.discriminator.enabled, len(self._members)
        )
        if config.loss.learn_radius:
            params["radius"] = np.full(1, config.loss.radius, np.float32)
        return step.State(params, step.optimiser(config).init(params))

    def bank(self, state: step.State) -> Block:
        """Every block, stacked. It follows from the parameters, so a checkpoint need not hold it."""
        options = self._config.bank
        # As an attribute, `update` is a method of every ConfigDict.
        params = jax.device_put((state if options["update"] else self.initial_state).params)
        blocks = [jax.device_get(build_block(params, means, options.extra_features)) for means in self._means]
        return jax.tree.map(lambda *xs: np.stack(xs), *blocks)

    def plan(self, _number: int, state: Callable[[], step.State]) -> Epoch:
        return Epoch(self.train_step, self.bank(state()))

    def run(self, checkpoints: Path | None) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """The arrays that the classes share, and those of each class, after the last epoch."""
        log.info(
            "%s", parameter_overview.get_parameter_overview(self.initial_state.params, include_stats=False)
        )
        state = self.loop.run(self.initial_state, self.plan, self._config.num_epochs, checkpoints)
        stacked = self.bank(state)
        blocks = [Block(*arrays)._asdict() for arrays in zip(*stacked, strict=True)]
        means = (grouping.mean_stages(self._images(records)) for records in self._members)
        own = [{"mean_input": np.asarray(network.mean_input(stages))} for stages in means]
        if not self._config.bank.per_class:
            return {"params": state.params, "block": blocks[0]}, own
        return {"params": state.params}, [{**x, "block": block} for x, block in zip(own, blocks, strict=True)]
