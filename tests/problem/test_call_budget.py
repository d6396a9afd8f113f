"""Counting and limiting of theory calls."""

import math

import pytest

from cobaya_dali.errors import BudgetError
from cobaya_dali.problem.call_budget import CallBudget


def test_default_budget_is_unlimited():
    budget = CallBudget()
    budget.consume(10**9)
    assert budget.remaining_count == math.inf


def test_request_above_remaining_count_raises_and_charges_nothing():
    budget = CallBudget(10)
    budget.consume(7)
    with pytest.raises(BudgetError, match="max_calls"):
        budget.consume(4)
    assert budget.used_count == 7
    budget.consume(3)
    assert budget.remaining_count == 0


def test_tightest_of_nested_limits_applies():
    budget = CallBudget(10)
    budget.consume(2)
    with budget.limit_calls(5):
        budget.consume(1)
        with budget.limit_calls(100):
            assert budget.remaining_count == 4
        with budget.limit_calls(1):
            assert budget.remaining_count == 1
    assert budget.remaining_count == 7


def test_temporary_limit_is_removed_after_error():
    budget = CallBudget(10)
    with pytest.raises(BudgetError), budget.limit_calls(1):
        budget.consume(2)
    assert budget.remaining_count == 10


def test_extending_limit_leaves_temporary_limit_unchanged():
    budget = CallBudget(2)
    with budget.limit_calls(3):
        budget.extend_limit(5)
        assert budget.remaining_count == 3
    assert budget.remaining_count == 7


def test_new_attempt_resets_used_count_and_charges_earlier_evaluations():
    budget = CallBudget(10)
    budget.profiling_count = 2
    budget.computed_count = 3
    budget.consume(4)
    budget.start_attempt()
    assert budget.used_count == 0
    assert budget.remaining_count == 5


def test_cache_verification_is_not_a_new_evaluation():
    budget = CallBudget()
    budget.profiling_count = 1
    budget.is_cache_reused = True
    assert budget.evaluation_count == 1
    assert budget.new_evaluation_count == 0


def test_direct_calls_are_counted_per_caller_and_not_limited():
    budget = CallBudget(1)
    budget.record_direct_calls("unbiased", 50)
    budget.record_direct_calls("biased", 7)
    assert budget.get_direct_call_count("biased") == 7
    assert budget.remaining_count == 1
