"""Scores in each precision, on whatever device is here, against float32 on the CPU."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest

from anomaly_jax.config import load_config
from anomaly_jax.parallel import devices
from tests.support import python, scores

CODE = """
import sys, rdcfa_jax
model = rdcfa_jax.load(sys.argv[1])
model.config.precision = "float32"
print([verdict.score for verdict in model.predict(sys.argv[2])])
"""


@pytest.fixture(scope="module")
def reference(any_run, parts_folder):
    return json.loads(python("-c", CODE, any_run / "model", parts_folder / "gear/test", JAX_PLATFORMS="cpu"))


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.03)])
def test_scores_stay_within_the_stated_tolerance(any_model, parts_folder, reference, precision, tolerance):
    model = replace(any_model, config=load_config(any_model.config, {"precision": precision}))
    deviation = np.abs(np.divide(scores(model, parts_folder / "gear/test"), reference) - 1).max()
    print(f"{precision}: scores deviate by up to {deviation:.2g}")
    assert deviation < tolerance


def test_an_accelerators_batches_give_the_scores_of_single_images(any_model, parts):
    batched, images = replace(any_model), [sample.image for sample in parts.test[9:16]]
    batched.extractor.batch_size = 4
    verdicts = batched.predict(images)
    assert [verdict.class_name for verdict in verdicts] == ["gear"] * 3 + ["plate"] * 4
    assert [verdict.score for verdict in verdicts] == pytest.approx(scores(any_model, images), rel=0.01)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_batched_inference_lowers_for_accelerators(any_model, platform, monkeypatch):
    model = replace(any_model, config=load_config(any_model.config, {"precision": "bfloat16"}))
    extractor, scorer = model.extractor, model.head.scorer("gear")
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    infer = jax.jit(lambda views: devices.map_batched(scorer, [x.grids for x in extractor(views)]))
    views = jax.ShapeDtypeStruct((3, model.input_spec.height, model.input_spec.width, 3), np.float32)
    assert "bf16" in infer.trace(views).lower(lowering_platforms=(platform,)).as_text()
