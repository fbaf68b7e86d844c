import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tunefork._analysis.stats import gap_interval, summarise, t_quantile

samples = st.lists(st.integers(-10_000, 10_000).map(lambda n: n / 7), min_size=2, max_size=30, unique=True)


@pytest.mark.parametrize("probability", [0.6, 0.975, 0.995])
def test_t_quantile_equals_scipys(probability):
    for freedom in (1, 1.37, 2, 3, 9, 29.5, 200, 5000, 100_000):
        assert t_quantile(probability, freedom) == pytest.approx(stats.t.ppf(probability, freedom), rel=1e-8)


@given(samples)
def test_summary_equals_numpy_and_scipy(values):
    interval = stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))
    expected = (np.mean(values), np.std(values, ddof=1), len(values), *interval)
    assert summarise(values) == pytest.approx(expected, rel=1e-7, abs=1e-6)


@given(samples, samples)
def test_gap_is_welchs_interval(first, second):
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert gap_interval(summarise(first), summarise(second)) == pytest.approx(expected, rel=1e-6, abs=1e-5)


def test_equal_values_have_no_spread_and_one_value_has_none_defined():
    assert summarise([0.1] * 3) == (0.1, 0.0, 3, 0.1, 0.1)
    assert math.isnan(summarise([0.1]).std)


def test_huge_values_do_not_overflow():
    assert summarise([1e308, 1.5e308]).mean == pytest.approx(1.25e308)
    assert summarise([1e200, 3e200]).std == pytest.approx(math.sqrt(2) * 1e200)
