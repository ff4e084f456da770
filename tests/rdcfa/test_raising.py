import numpy as np
import pytest
from ml_collections import ConfigDict

from anomaly_jax.models.base_model import ProductClass
from anomaly_jax.models.calibration import Calibration
from anomaly_jax.models.terms import ImageScore, TermState
from rdcfa_jax.taught import raising

SETTINGS = ConfigDict({"whole": {"weight": 0.425}, "area": {"weight": 0.95}})


def example(patch, whole):
    return ImageScore(max(patch, whole), {"patch": patch, "whole": whole, "area": patch}, np.zeros((1, 1)))


def test_a_term_is_raised_only_if_it_would_find_enough_of_the_examples():
    wrong_label, crack, faint = example(1.0, 1.1), example(1.5, 1.1), example(1.0, 1.05)
    assert raising.factors_for([wrong_label, crack, crack], SETTINGS, 1.2) == {"whole": 2}
    assert not raising.factors_for([wrong_label, crack, crack, faint], SETTINGS, 1.2)
    assert raising.raised_score(wrong_label, {"whole": 2}) == pytest.approx(1.21)


def test_raising_a_term_takes_its_value_to_a_power():
    product = ProductClass(Calibration.fit([2, 4, 6], [2, 4, 6], 0.3), None, {"whole": TermState(3.0, 0.5)})
    gain, power, _ = raising.with_raised_terms(product, {"whole": 2.0}).terms["whole"]
    assert gain / 4 * 9**power == pytest.approx((3 / 4 * 9**0.5) ** 2)
