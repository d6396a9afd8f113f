"""Memoization of the slow block's outputs."""

import numpy as np
import pytest

from cobaya_dali.errors import BudgetError
from cobaya_dali.problem.call_budget import CallBudget
from cobaya_dali.problem.evaluation_store import EvaluationStore

MAX_CALLS = 3


@pytest.fixture
def batches():
    """The slow parameter's values in each batch that `store` has computed."""
    return []


@pytest.fixture
def store(batches):
    """A store of (x, x^2) for one slow parameter x, which fails if x < 0, and one fast one."""

    def compute_outputs(points):
        batches.append(points[:, 0].tolist())
        return ["negative x" if x < 0 else np.array([x, x**2]) for x in points[:, 0]]

    return EvaluationStore(np.array([0]), compute_outputs, CallBudget(MAX_CALLS))


def test_each_slow_point_is_computed_and_charged_once(store, batches):
    outputs = store(np.array([[2.0, 0.0], [3.0, 0.0], [2.0, 1.0]]))
    store(np.array([[3.0, 5.0]]))
    np.testing.assert_array_equal(outputs, [[2, 4], [3, 9], [2, 4]])
    assert batches == [[2, 3]]
    assert store.budget.used_count == 2


def test_negative_zero_equals_zero(store):
    store(np.array([[0.0, 0.0], [-0.0, 0.0]]))
    assert store.budget.used_count == 1


def test_failure_gives_nan_row_and_is_listed_separately(store):
    outputs = store(np.array([[-1.0, 7.0], [1.0, 8.0]]))
    np.testing.assert_array_equal(outputs, [[np.nan, np.nan], [1, 1]])
    assert store.last_failure == "negative x"
    np.testing.assert_array_equal(store.get_points(), [[1, 8]])
    np.testing.assert_array_equal(store.get_points(succeeded=False), [[-1, 7]])


def test_batch_above_budget_is_not_computed(store, batches):
    points = np.arange(2.0 * (MAX_CALLS + 1)).reshape(-1, 2)
    with pytest.raises(BudgetError):
        store(points)
    assert not batches


def test_preloaded_evaluation_is_not_charged(store, batches):
    store.add_evaluation(np.array([5.0, np.nan]), np.array([1.0, 2.0]))
    np.testing.assert_array_equal(store(np.array([[5.0, 0.0]])), [[1, 2]])
    assert not batches
    assert store.budget.used_count == 0


def test_ever_finite_mask_accumulates_until_output_count_changes(store):
    store.add_evaluation(np.array([1.0, 0.0]), np.array([1.0, np.nan, np.nan]))
    store.add_evaluation(np.array([2.0, 0.0]), np.array([np.nan, 1.0, np.nan]))
    assert store.ever_finite_mask.tolist() == [True, True, False]
    store.add_evaluation(np.array([1.0, 0.0]), np.array([np.nan, 1.0]))
    assert store.ever_finite_mask.tolist() == [False, True]
