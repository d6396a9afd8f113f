"""Check the conditions of Wilks's theorem in a sweep, while each row's model is in memory."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.model.component_graph import compute_input_values
from cobaya_dali.cobaya_interface.runs.model_forecast import ModelForecast
from cobaya_dali.errors import BudgetError
from cobaya_dali.pipeline.nesting import NOT_NESTED, UNCHECKED, Nesting, NullModel, check_nesting
from cobaya_dali.report.sweep.row import SweepRow


class NestingChecks:
    """The nesting relation of each row to its baseline, which is the first row with the same data.

    Of two related rows, the one with fewer parameters must be passed to `add_forecast` first.

    Parameters
    ----------
    row_values : sequence of dict
        Each row's values, by column name.
    parameter_counts : sequence of int
        Each row's number of sampled parameters.
    """

    def __init__(
        self, row_values: Sequence[dict[str, Any]], parameter_counts: Sequence[int]
    ) -> None:
        self._null_models: dict[int, NullModel] = {}
        self._nestings: dict[int, Nesting] = {}
        # Row indices (smaller, larger), for each row whose size differs from its baseline's.
        self._pairs: dict[int, tuple[int, int]] = {}
        baseline_indices: dict[str, int] = {}
        for index, values in enumerate(row_values):
            baseline = baseline_indices.setdefault(SweepRow(values, None).data_label, index)
            if parameter_counts[index] < parameter_counts[baseline]:
                self._pairs[index] = (index, baseline)
            elif parameter_counts[index] > parameter_counts[baseline]:
                self._pairs[index] = (baseline, index)

    def has_fewer_parameters(self, index: int) -> bool:
        """Return whether row `index` samples fewer parameters than its baseline."""
        return index in self._pairs and self._pairs[index][0] == index

    def add_forecast(self, index: int, forecast: ModelForecast) -> None:
        """Check a finished row against its smaller models, and record it for its larger ones."""
        fit = forecast.get_fit()
        if fit is None:
            return
        with np.errstate(all="ignore"), contextlib.suppress(BudgetError):
            for row_index, (smaller, larger) in self._pairs.items():
                if larger == index and smaller in self._null_models:
                    self._nestings[row_index] = check_nesting(self._null_models[smaller], fit)
            if any(smaller == index for smaller, _ in self._pairs.values()):
                compute_inputs = partial(compute_input_values, forecast.model)
                self._null_models[index] = NullModel.from_fit(fit, compute_inputs)

    def get_nesting(self, index: int) -> Nesting:
        """Return the nesting relation of row `index` to its baseline."""
        return self._nestings.get(index, UNCHECKED) if index in self._pairs else NOT_NESTED
