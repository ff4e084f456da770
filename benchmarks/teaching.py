"""What `teach` gains, as the mean of three draws of the examples, on the defects that were not taught.

python -m benchmarks.teaching [--study NAME ...] DATA RUN/model [DATA RUN/model ...]

Each DATA is one product in MVTec AD's layout, and the model is the default recipe trained on it.
"""

import argparse
import logging
import resource
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np

import rdcfa_jax
from anomaly_jax.data.dataset import Dataset, Sample
from anomaly_jax.data.dataset_stats import pixel_digest
from anomaly_jax.data.images import ImageSource, read_image
from anomaly_jax.data.sources import read_dataset
from anomaly_jax.errors import UserError
from anomaly_jax.models.prediction import Prediction
from benchmarks.timing import Work, measure
from rdcfa_jax.model import Model
from rdcfa_jax.taught.look import Look

DRAWS, GOOD_IMAGES = 3, 100
_LOOK = Model.look


class Product:
    """Computes the untaught terms of each image once, and again if a lesson raises the weight of one."""

    def __init__(self, folder: str, model: str) -> None:
        self.model, data = rdcfa_jax.load(model), read_dataset(folder)
        [self.name] = self.model.classes
        some = np.unique(np.linspace(0, len(data.train) - 1, GOOD_IMAGES).astype(int))
        self.train = [data.train[index] for index in some]
        self.good = [sample for sample in data.test if not sample.anomalous]
        self.defects = [sample for sample in data.test if sample.anomalous]
        self.types = sorted({sample.defect_type for sample in self.defects})
        self._looks: dict[object, Look] = {}

    def _look(self, model: Model, image: ImageSource) -> Look:
        powers = tuple(float(term.power) for term in model.classes[self.name].terms.values())
        key = pixel_digest(image) if isinstance(image, np.ndarray) else image, powers
        if key not in self._looks:
            self._looks[key] = _LOOK(model, self.name, image)
        return self._looks[key]

    def draw(self, count: int, seed: int, kind: str | None = None) -> list[Sample]:
        """At random, with the types taking turns."""
        order = np.random.default_rng(seed).permutation(len(self.defects))
        shuffled = [self.defects[i] for i in order if kind in (None, self.defects[i].defect_type)]
        kinds = [sample.defect_type for sample in shuffled]
        turns = [kinds[:index].count(own) for index, own in enumerate(kinds)]
        return [shuffled[index] for index in np.argsort(turns, kind="stable")[:count]]

    def lesson(self, examples: Sequence[Sample], masks: bool) -> Dataset:
        return Dataset(self.train, [x if masks else replace(x, masks=()) for x in examples], named=False)

    def taught(self, examples: Sequence[Sample], *, masks: bool = False) -> Model:
        with mock.patch.object(Model, "look", lambda model, _, image: self._look(model, image)):
            try:
                return self.model.teach(self.lesson(examples, masks), allow_misses=True)
            except UserError as error:
                print(f"{self.name}: not taught: {error}")
                return self.model

    def verdicts(self, model: Model, samples: Sequence[Sample]) -> list[Prediction]:
        looks = (self._look(model, sample.image) for sample in samples)
        return [model.verdict(self.name, model.finished(self.name, x), None, x.size) for x in looks]

    def alarms(self, model: Model, samples: Sequence[Sample]) -> float:
        return 100 * float(np.mean([verdict.anomalous for verdict in self.verdicts(model, samples)]))

    def others(self, examples: Sequence[Sample]) -> list[Sample]:
        return [sample for sample in self.defects if sample not in examples]


def misses(count: int, masks: bool, product: Product) -> Iterator[Sequence[float]]:
    for seed in range(DRAWS):
        examples = product.draw(count, seed)
        models = product.model, product.taught(examples, masks=masks)
        missed = [100 - product.alarms(model, product.others(examples)) for model in models]
        yield [*missed, *(product.alarms(model, product.good) for model in models)]


def other_types(product: Product) -> Iterator[Sequence[float]]:
    for kind in product.types if len(product.types) > 2 else ():
        others = [sample for sample in product.defects if sample.defect_type != kind]
        before = product.alarms(product.model, others)
        for seed in range(DRAWS):
            found = [
                v
                for v in product.verdicts(product.taught(product.draw(5, seed, kind)), others)
                if v.anomalous
            ]
            unknown = np.mean([verdict.defect_type == "unknown" for verdict in found])
            yield before, 100 * len(found) / len(others), 100 * unknown


def types(product: Product) -> Iterator[Sequence[float]]:
    for seed in range(DRAWS if len(product.types) > 2 else 0):
        examples = product.draw(5 * len(product.types), seed)
        others = product.others(examples)
        pairs = zip(product.verdicts(product.taught(examples), others), others, strict=True)
        named = [(verdict.defect_type, sample.defect_type) for verdict, sample in pairs if verdict.anomalous]
        yield 100 * np.mean([(given == true, given == "unknown") for given, true in named], axis=0)


def cost(product: Product) -> Iterator[Sequence[float]]:
    """Run it alone, on one product."""
    start = time.perf_counter()
    taught = product.model.teach(product.lesson(product.draw(10, 0), masks=True))
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    image = read_image(product.good[0].image)
    # Taking turns, both meet the same state of the machine.
    works = [Work(partial(model.predict, [image]), 1, 3, 1) for model in (product.model, taught)]
    yield seconds, peak, *1000 * np.median([[measure(x).seconds for x in works] for _ in range(15)], axis=0)


class Study(NamedTuple):
    rows: Callable[[Product], Iterator[Sequence[float]]]
    columns: str


_MISSES = "misses before | after | false alarms before | after"
STUDIES = {
    "five": Study(partial(misses, 5, False), _MISSES),
    "ten": Study(partial(misses, 10, True), _MISSES),
    "other_types": Study(other_types, "recall before | after | called unknown"),
    "types": Study(types, "right type | called unknown"),
    "cost": Study(cost, "seconds | peak GB | ms a verdict before | after"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", action="append", choices=STUDIES, help="by default, all but cost")
    parser.add_argument("pairs", nargs="+", metavar="DATA MODEL")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    tables: dict[str, dict[str, np.ndarray]] = {name: {} for name in args.study or list(STUDIES)[:-1]}
    for folder, model in zip(args.pairs[::2], args.pairs[1::2], strict=True):
        product = Product(folder, model)
        for name, table in tables.items():
            if rows := list(STUDIES[name].rows(product)):
                table[product.name] = np.mean(rows, axis=0)
                print(product.name, name, table[product.name].round(1), file=sys.stderr, flush=True)
    for name, table in tables.items():
        print(f"\n| {name} | {STUDIES[name].columns} |")
        for label, row in (table | {"mean": np.mean(list(table.values()), axis=0)} if table else {}).items():
            print(f"| {label} | {' | '.join(f'{x:.1f}' for x in row)} |")


if __name__ == "__main__":
    main()
