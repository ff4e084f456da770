"""The terms that stand beside the patch score in the default recipe."""

import numpy as np
from ml_collections import ConfigDict
from PIL import Image
from scipy.stats import norm

from anomaly_jax.models.calibration import fit_upper_half
from anomaly_jax.models.prediction import Prediction
from anomaly_jax.models.terms import ExtraTerms, ImageScore, TermInput
from rdcfa_jax.closed_form.head import _distances
from rdcfa_jax.closed_form.state import BankState
from rdcfa_jax.settings import SCHEMA
from rdcfa_jax.terms.amount import Amount
from rdcfa_jax.terms.area import Area
from rdcfa_jax.terms.whole import Whole
from tests.support import images_of

NO_THUMBNAIL = np.zeros((64, 64, 3), np.float32)
AREA = {"weight": 1.0, "handicap": 0.0, "patches": 3}


def test_area_is_the_mean_of_the_worst_patches():
    term = Area(ConfigDict({"patches": 3}))
    description = term.describe(TermInput(NO_THUMBNAIL, patch_scores=np.array([[1.0, 9], [2, 4]])))
    assert term.anomaly_map({}, description).item() == 5


def test_only_a_patch_beyond_the_usual_length_is_damped():
    bank = BankState(
        np.zeros(2, "f4"), np.eye(2, dtype="f4"), np.zeros((1, 2), "f4"), np.ones(()), np.array(4.0)
    )
    distances = _distances(bank, np.array([[[3, 0], [0, 16]]], "f4"), 0.5, "float32")
    np.testing.assert_allclose(distances, [[3, 16 / 2]], rtol=1e-5)


def assembly(random, bottle, label):
    """A description whose cells each have their own look. Two of them also show the variant."""
    cells = np.arange(16.0).reshape(4, 4, 1) + random.normal(0, 0.01, (4, 4, 3))
    cells[0, 0, 0] += bottle
    cells[3, 3, 0] += label
    return np.concatenate([cells, np.ones((4, 4, 1))], axis=-1).astype(np.float32)


def test_whole_sees_components_that_do_not_belong_together_until_it_is_extended():
    term, random = Whole(ConfigDict(Whole.defaults)), np.random.default_rng(0)
    good = np.stack([assembly(random, variant, variant) for variant in [0, 1] * 10])
    arrays, mixed = term.fit(good), assembly(random, 0, 1)
    assert term.suits(good) and term.anomaly_map(arrays, assembly(random, 1, 1)).max() < 0.1
    places = np.argwhere(np.asarray(term.anomaly_map(arrays, mixed)) > 0.4)
    assert places.tolist() == [[0, 0], [3, 3]]
    assert term.anomaly_map(term.extend(arrays, mixed[None]), mixed).max() < 0.1


def test_whole_leaves_a_texture_alone():
    assert not Whole(ConfigDict(Whole.defaults)).suits(np.random.default_rng(0).normal(size=(20, 4, 4, 4)))


def test_a_wrong_hue_alarms_and_a_change_of_light_does_not(default_model, parts):
    good = images_of(parts.test, "gear")[0]
    turned = np.array(Image.fromarray(good).convert("HSV"))
    turned[..., 0] += 16
    turned = np.asarray(Image.frombytes("HSV", good.shape[1::-1], turned.tobytes()).convert("RGB"))
    lit = [(good * gain).clip(0, 255).astype(np.uint8) for gain in (0.85, 1.15)]
    wrong, darker, brighter = default_model.predict([turned, *lit])
    assert wrong.terms["colour"] > wrong.threshold and wrong.mask[128, 60]
    assert not darker.anomalous and not brighter.anomalous


def test_a_smallest_defect_does_not_hide_a_term_that_stands_above_the_map(default_model):
    faint = ImageScore(np.array(1.5), {"area": np.array(1.5)}, np.ones((64, 64), np.float32))
    assert default_model._without_small_regions("gear", faint, 50, (256, 256)).score == 1.5


def test_a_wide_faint_defect_gets_a_region_although_no_pixel_passes_the_threshold():
    values = np.ones((20, 20), np.float32)
    values[5:10, 5:15] = 1.2
    values[7, 7] = 1.22
    verdict = Prediction(1.5, 1.3, 1.3, "part", (20, 20), values)
    assert [(region.box, region.area) for region in verdict.regions] == [((5, 5, 15, 10), 50)]


def test_a_term_that_few_images_calibrate_weighs_less():
    terms = ExtraTerms("rdcfa_jax.terms", ConfigDict({"terms": {"area": AREA}}))
    few = np.linspace(1, 2, 8)
    # Of few images, the term's whole spread counts, and here that is wider than its upper half.
    for count, expected in [(8, fit_upper_half(few)[1] / np.log(few).std(ddof=1) / 3), (48, 1)]:
        scores, every = np.linspace(1, 2, count), np.ones(count, bool)
        images = [{"area": np.full((1, 1), score)} for score in scores]
        states, _ = terms.fit(images, scores, folds=np.arange(count) % 8, learnt=every, calibrates=every)
        np.testing.assert_allclose(states["area"].power, expected, rtol=1e-4)


def test_a_handicap_lowers_a_term_by_standard_deviations_of_the_base_score():
    terms = ExtraTerms("rdcfa_jax.terms", ConfigDict({"terms": {"area": AREA | {"handicap": 2.0}}}))
    scores, every = np.exp(0.1 * norm.ppf(np.linspace(0.001, 0.999, 200))), np.ones(200, bool)
    images = [{"area": np.full((1, 1), score)} for score in scores]
    states, combined = terms.fit(images, scores, folds=np.arange(200) % 8, learnt=every, calibrates=every)
    np.testing.assert_allclose(states["area"].gain, np.exp(-0.2), rtol=0.01)
    np.testing.assert_array_equal(combined, scores)


def test_amount_sees_a_missing_part_and_a_second_one_and_no_usual_change():
    term = Amount(ConfigDict())

    def described(*shares):
        return np.stack([term.describe(TermInput(NO_THUMBNAIL, part_share=share)) for share in shares])

    arrays = term.fit(described(0.18, 0.2, 0.22))
    values = [term.anomaly_map(arrays, x).max() for x in described(0.0, 0.15, 0.27, 0.4)]
    np.testing.assert_allclose(values, [1.5, 1, 1, 0.4 / 0.22 / 1.3], rtol=1e-3)
    assert term.anomaly_map(term.extend(arrays, described(0.4)), described(0.4)[0]).max() == 1
    assert term.suits(described(0.2)) and not term.suits(described(1.0))


def test_a_term_is_not_amplified_because_its_few_highest_values_are_equal():
    config = SCHEMA.complete(ConfigDict({"terms": {"area": {"weight": 1.0}}}))
    base, area = np.exp([-0.1, -0.1, -0.05, 0, 0, 0.1, 0.1, 0.15]), np.exp([-0.2, -0.15, -0.1, *[0] * 5])
    states, _ = ExtraTerms(SCHEMA.terms_package, config).fit(
        [{"area": np.full((1, 1), value)} for value in area],
        base,
        folds=np.arange(8),
        learnt=np.ones(8, bool),
        calibrates=np.ones(8, bool),
    )
    assert states["area"].power < 1
