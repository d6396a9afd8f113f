"""The last stages of the set-up: each likelihood's measurement, and the `Problem` of them all."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cobaya_dali.cobaya_interface.evaluation.fast_block import FastBlockConfig
from cobaya_dali.cobaya_interface.evaluation.likelihood_set import LikelihoodSet
from cobaya_dali.cobaya_interface.evaluation.partitioned_model import (
    NON_FINITE_LIKELIHOOD_MESSAGE,
    PartitionedModel,
)
from cobaya_dali.cobaya_interface.model.derived_parameters import compute_derived_parameters
from cobaya_dali.cobaya_interface.model.parameters import get_derived_periods
from cobaya_dali.cobaya_interface.model.prior_terms import get_joint_priors, get_prior_terms
from cobaya_dali.cobaya_interface.model.probe import get_probes
from cobaya_dali.cobaya_interface.model.setup_errors import AdapterMismatchError
from cobaya_dali.io.cache.flat_record import POWER_GRID_PREFIX, RecordSchema
from cobaya_dali.numerics.arrays import Array
from cobaya_dali.problem.compression import MIN_OBSERVABLES_TO_COMPRESS, CompressedGaussian
from cobaya_dali.problem.costs import EvaluationCosts
from cobaya_dali.problem.measurements import Gaussian, Measurement
from cobaya_dali.problem.problem import LikelihoodTerm, Problem, make_failure_error


@dataclass(frozen=True)
class MeasurementSet:
    """The data and noise of every likelihood.

    Attributes
    ----------
    mock_observables : dict of (m,) arrays
        The observables at the mock point, for each likelihood that has any.
    max_vector_size : int
        The most values that the slow block or one likelihood gives at a point, uncompressed.
    """

    by_name: dict[str, Measurement]
    mock_observables: dict[str, Array]
    max_vector_size: int
    is_compressed: bool = False


def build_measurements(
    model: PartitionedModel,
    mock_point: Array,
    cache_directory: Path | None,
    fiducial_states: dict[str, Any],
) -> MeasurementSet:
    """Build each likelihood's measurement, with mock data generated at `mock_point`, (n,).

    `fiducial_states`, unless empty, replace the states that probes would read from the theory.
    """
    runtime = model.runtime
    fast_block = runtime.fast_block
    names = list(runtime.accessors)
    slow_outputs = model.store(mock_point[None])
    for probe in get_probes(model.model).values():
        probe.cache_directory = cache_directory
    evaluate_mock_point = partial(
        fast_block.evaluate_points,
        mock_point[None],
        slow_outputs,
        names,
        use_adapters=True,
        strict=True,
    )
    outputs = evaluate_mock_point()
    if not fiducial_states and not outputs.failed_mask[0]:
        fiducial_states = fast_block.read_fiducial_states()
    if fiducial_states:
        # The states change the probes' predictions.
        fast_block.set_fiducial_states(fiducial_states)
        outputs = evaluate_mock_point()
    fast_block.add_slow_likelihoods(outputs, slow_outputs, names)

    observables = {name: rows[0] for name, rows in outputs.observables.items()}
    is_finite = all(np.isfinite(values).all() for values in observables.values())
    if outputs.failed_mask[0] or not is_finite:
        cause = outputs.last_failure or model.store.last_failure or NON_FINITE_LIKELIHOOD_MESSAGE
        raise make_failure_error(cause, model.priors.names, mock_point)

    measurements = runtime.history.measurements
    pending = {name: observables.get(name) for name in names if name not in measurements}
    measurements.update(runtime.create_measurements(pending, cache_directory))
    max_vector_size = max([model.schema.vector_size, *map(len, observables.values())])
    return MeasurementSet(dict(measurements), observables, max_vector_size)


def compress_measurements(model: PartitionedModel, measurements: MeasurementSet) -> MeasurementSet:
    """Compress the long Gaussian measurements, and the store's outputs with them, if possible.

    All likelihoods must be slow probes. Any other could raise a SetupAssumptionError, and the
    restart would need the uncompressed vectors.
    """
    runtime = model.runtime
    for name, accessor in runtime.accessors.items():
        if not accessor.is_probe or name not in model.partition.slow_components:
            return measurements
    compressors = {
        name: CompressedGaussian(measurement)
        for name, measurement in measurements.by_name.items()
        if type(measurement) is Gaussian and len(measurement.data) >= MIN_OBSERVABLES_TO_COMPRESS
    }
    if not compressors:
        return measurements

    model.output_pipeline.enable_compression(compressors)
    for point in model.store.get_points():
        vector = model.store.fetch_evaluations(point[None])[0]
        assert not isinstance(vector, str)
        record = model.output_pipeline.compress_vector(vector)
        model.store.add_evaluation(point, record.vector)
    runtime.history.measurements.update(compressors)
    runtime.fast_block.configure(FastBlockConfig(model.partition, RecordSchema(record.structure)))
    compressed_data = {name: compressor.data for name, compressor in compressors.items()}
    return replace(
        measurements,
        by_name=measurements.by_name | compressors,
        mock_observables=measurements.mock_observables | compressed_data,
        is_compressed=True,
    )


@dataclass(frozen=True, eq=False)
class ProblemBuilder:
    """The results of the set-up, from which posteriors that share one store can be built.

    Attributes
    ----------
    costs : EvaluationCosts
        As profiled, unless the forecast's options override them.
    trial_steps : (n,) array
        See `Problem`.
    prior_distributions : mapping
        The priors of the parameters that any model of a comparison samples.
    """

    model: PartitionedModel
    measurements: MeasurementSet
    costs: EvaluationCosts
    trial_steps: Array
    prior_distributions: Mapping[str, Any]

    def build_problem(self, replacements: Mapping[str, Measurement] | None = None) -> Problem:
        """Return the posterior, with `replacements` in place of those likelihoods' measurements."""
        runtime = self.model.runtime
        cobaya_model = self.model.model
        terms = self._build_terms({**self.measurements.by_name, **(replacements or {})})
        likelihoods = LikelihoodSet(
            runtime.chunk_evaluator, terms, runtime.budget, runtime.progress
        )
        config = runtime.fast_block.config
        product_mask = np.arange(config.schema.vector_size) < config.product_columns.stop
        log_eligible_mask = product_mask.copy()
        for entry_name, columns in config.schema.columns.items():
            # An auto-spectrum of P(k) is stored as its logarithm already.
            if entry_name.startswith(POWER_GRID_PREFIX):
                log_eligible_mask[columns] = False
        likelihood_names = [term.name for term in terms]
        return Problem(
            priors=runtime.priors,
            store=self.model.store,
            likelihoods=likelihoods,
            source=self.model.store,
            trial_steps=self.trial_steps,
            product_mask=product_mask,
            log_eligible_mask=log_eligible_mask,
            compute_derived=partial(
                compute_derived_parameters,
                cobaya_model,
                likelihood_names,
                likelihoods.derived_names,
            ),
            joint_priors=get_joint_priors(cobaya_model),
            progress=runtime.progress,
            costs=self.costs,
            prior_terms=get_prior_terms(cobaya_model, self.prior_distributions),
            derived_periods=get_derived_periods(cobaya_model),
        )

    def _build_terms(self, measurements: Mapping[str, Measurement]) -> list[LikelihoodTerm]:
        """Assign consecutive columns to the likelihoods. One without observables has one column."""
        terms = []
        start = 0
        for name in self.model.runtime.accessors:
            measurement = measurements[name]
            observables = self.measurements.mock_observables.get(name)
            column_count = 1 if observables is None else len(observables)
            if measurement.data is not None and column_count != len(measurement.data):
                raise AdapterMismatchError(name)
            columns = slice(start, start + column_count)
            is_emulated = name in self.model.partition.slow_components
            terms.append(LikelihoodTerm(name, columns, measurement, is_emulated))
            start = columns.stop
        return terms
