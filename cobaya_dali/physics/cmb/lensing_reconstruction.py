"""The noise of full-sky quadratic lensing estimators (Okamoto & Hu 2003), with delensing.

Every spectrum has shape (lmax + 1,) and starts at l = 0. CMB spectra and their noise are C_l in
uK^2, and those of the lensing potential are dimensionless. A field is "t", "e" or "b".
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from cobaya_dali.numerics.arrays import Array
from cobaya_dali.physics.cmb.instrument import UNMEASURED_NOISE, combine_noise_spectra
from cobaya_dali.physics.cmb.mode_coupling import (
    Coupling,
    Vertex,
    build_lensing_vertex,
    evaluate_couplings,
)
from cobaya_dali.physics.cmb.wigner import WignerGrid

ESTIMATORS = ("tt", "te", "ee", "eb", "tb")
# minimum_variance combines the estimators with their covariances and delenses only B modes, as
# real experiments do. The others sum inverse variances: iterative delenses all spectra, and
# quadratic none.
RECONSTRUCTION_METHODS = ("minimum_variance", "iterative", "quadratic")
FIELD_SPINS = {"t": 0, "e": 2, "b": 2}
# Empirical: delensing has converged when the noise changes by less than this fraction.
DELENSING_TOLERANCE = 2e-3
# Empirical: multipoles with a higher noise-to-signal ratio are left out of that test.
MAX_TESTED_NOISE_RATIO = 1e3
# Empirical: a safeguard in case delensing does not converge.
MAX_DELENSING_ITERATIONS = 20
# Lenses larger than the spacing of the acoustic peaks shift the CMB without smoothing the peaks.
PEAK_SMOOTHING_MULTIPOLE = 200

type SpectraByName = Mapping[str, Array]


@dataclass(frozen=True)
class Reconstruction:
    """The settings of a lensing reconstruction. The field names are part of a disk cache's key.

    Attributes
    ----------
    estimators
        A subset of `ESTIMATORS`.
    temperature, polarisation
        The inclusive multipole ranges of T, and of E and B.
    method
        One of `RECONSTRUCTION_METHODS`.
    """

    estimators: tuple[str, ...] = ESTIMATORS
    temperature: tuple[int, int] = (2, 3000)
    polarisation: tuple[int, int] = (2, 5000)
    method: str = "iterative"

    @property
    def lmax(self) -> int:
        """The highest multipole that the estimators use."""
        fields = set("".join(self.estimators))
        return max(self._get_ell_range(field)[1] for field in fields)

    def _get_ell_range(self, field: str) -> tuple[int, int]:
        return self.temperature if field == "t" else self.polarisation

    def compute_noise(
        self, lensed: SpectraByName, unlensed: SpectraByName, noise: SpectraByName
    ) -> dict[str, Array]:
        """Return N_L of the lensing potential for each estimator, and their combination as "mv".

        `lensed` holds tt, te, ee, bb and pp; `unlensed` tt, te, ee and bb; `noise` tt, ee and bb.
        """
        grid = WignerGrid(len(lensed["pp"]) - 1)
        groups = self._group_estimators()
        group_noise = [self._compute_group_noise(grid, lensed, noise, group) for group in groups]
        result = _combine_groups(group_noise)
        if self.method == "quadratic":
            return result
        delenser = _Delenser(grid, lensed, unlensed, self._compute_wiener_filters(lensed, noise))
        for _ in range(MAX_DELENSING_ITERATIONS):
            previous_noise = result["mv"]
            if self.method == "iterative":
                delensed = delenser.delens_spectra(previous_noise)
            else:
                delensed = {**lensed, "bb": delenser.delens_b_modes(previous_noise)}
            # The last group holds every estimator that the delensed spectra affect.
            group_noise[-1] = self._compute_group_noise(grid, delensed, noise, groups[-1])
            result = _combine_groups(group_noise)
            is_tested = previous_noise < MAX_TESTED_NOISE_RATIO * lensed["pp"]
            if np.allclose(
                result["mv"][is_tested], previous_noise[is_tested], rtol=DELENSING_TOLERANCE, atol=0
            ):
                break
        return result

    def _group_estimators(self) -> list[Sequence[str]]:
        """Return independent groups: estimators with a B mode are uncorrelated with the others."""
        if self.method != "minimum_variance":
            return [self.estimators]
        without_b = [name for name in self.estimators if "b" not in name]
        with_b = [name for name in self.estimators if "b" in name]
        return [without_b, with_b]

    def _compute_weights(self, spectra: SpectraByName, noise: SpectraByName) -> dict[str, Array]:
        """Return 1 / (C + N) of each field within its multipole range, and zero outside it."""
        weights = {}
        for field in FIELD_SPINS:
            first, last = self._get_ell_range(field)
            variance = spectra[2 * field] + noise[2 * field]
            weights[field] = np.zeros(len(variance))
            weights[field][first : last + 1] = 1 / variance[first : last + 1]
        return weights

    def _compute_wiener_filters(
        self, lensed: SpectraByName, noise: SpectraByName
    ) -> dict[str, Array]:
        """Return C / (C + N), the fraction of each spectrum's source that can be delensed.

        Lensing B modes are made from E modes, so their filter is that of E.
        """
        weights = self._compute_weights(lensed, noise)
        t_filter = lensed["tt"] / np.maximum(lensed["tt"] + noise["tt"], 1e-300)
        e_filter = lensed["ee"] / np.maximum(lensed["ee"] + noise["ee"], 1e-300)
        return {
            "tt": t_filter,
            "te": np.sqrt(t_filter * e_filter),
            "ee": e_filter,
            "bb": lensed["ee"] * weights["e"],
        }

    def _compute_group_noise(
        self, grid: WignerGrid, spectra: SpectraByName, noise: SpectraByName, names: Sequence[str]
    ) -> dict[str, Array]:
        """Return N_L of each estimator in `names`, and of their combination as "mv".

        An estimator has the weights f / (C_l1 C_l2) and the response
        R = sum |f|^2 / ((2L + 1) C_l1 C_l2), which is halved for two equal fields. With M the
        estimators' covariance, the combination has 1 / N_L = R^T M^-1 R.
        """
        if not names:
            return {"mv": np.full(grid.lmax + 1, UNMEASURED_NOISE)}
        weights = self._compute_weights(spectra, noise)
        # A key is an estimator and the one that it is paired with, or "" for its own response.
        couplings = {}
        for name in names:
            vertex = _build_response_vertex(spectra, name)
            couplings[name, ""] = _build_estimator_coupling(
                name, vertex, vertex, weights[name[0]], weights[name[1]]
            )
        if self.method == "minimum_variance":
            couplings |= _build_cross_couplings(spectra, noise, weights, names)
        sums = dict(zip(couplings, evaluate_couplings(grid, list(couplings.values()))))

        min_response = 1 / UNMEASURED_NOISE
        responses = np.array([sums.pop((name, "")).clip(min_response) for name in names]).T
        # Divided by the square roots of the responses, the covariance is close to the identity.
        scales = np.sqrt(responses)
        covariance = np.tile(np.eye(len(names)), (grid.lmax + 1, 1, 1))
        for (name, paired_fields), cross_term in sums.items():
            i = names.index(name)
            j = names.index(paired_fields if paired_fields in names else paired_fields[::-1])
            is_measured = responses[:, [i, j]].min(axis=1) > min_response
            scale = scales[:, i] * scales[:, j]
            covariance[:, i, j] += np.where(is_measured, cross_term, 0) / scale
            covariance[:, j, i] = covariance[:, i, j]
        information = (scales * np.linalg.solve(covariance, scales[..., None])[..., 0]).sum(axis=1)
        estimator_noise = np.diagonal(covariance, axis1=1, axis2=2) / responses
        return dict(zip(names, estimator_noise.T)) | {"mv": 1 / information}


def _get_parity(fields: str) -> int:
    """Return the parity of l1 + L + l2 at which lensing couples two `fields`."""
    return -1 if fields[1] == "b" else 1


def _build_response_vertex(spectra: SpectraByName, fields: str) -> list[Vertex]:
    """Return f, by which a lens correlates `fields[0]` at l1 with `fields[1]` at l2."""
    first = fields[0]
    second = fields[1]
    source_name = "".join(sorted(first + second.replace("b", "e"), reverse=True))
    vertex = build_lensing_vertex(FIELD_SPINS[second], spectra[source_name], deflected_leg=0)
    if second != "b":
        vertex += build_lensing_vertex(FIELD_SPINS[first], spectra[source_name], deflected_leg=2)
    return vertex


def _build_estimator_coupling(
    name: str, left: list[Vertex], right: list[Vertex], l1_weight: Array, l2_weight: Array
) -> Coupling:
    """Return the sum over l1 and l2 for estimator `name`, halved if its fields are equal."""
    symmetry_factor = np.full(len(l1_weight), 0.5 if name[0] == name[1] else 1.0)
    weights = (l1_weight, symmetry_factor, l2_weight)
    return Coupling(left, right, weights, _get_parity(name), free_leg=1)


def _build_cross_couplings(
    spectra: SpectraByName, noise: SpectraByName, weights: SpectraByName, names: Sequence[str]
) -> dict[tuple[str, str], Coupling]:
    """Return the terms that Wick's theorem adds to the covariance because T and E are correlated.

    Each key is an estimator, and the fields of another in the order in which they are contracted.
    """

    def compute_contraction(a: str, b: str) -> Array:
        power = spectra[a + a] + noise[a + a] if a == b else spectra["te"]
        return weights[a] * weights[b] * power

    couplings = {}
    for name, other_name in itertools.combinations_with_replacement(names, 2):
        orders = [other_name] if "b" in other_name else [other_name, other_name[::-1]]
        for fields in dict.fromkeys(orders):
            if fields != name:
                couplings[name, fields] = _build_estimator_coupling(
                    name,
                    _build_response_vertex(spectra, name),
                    _build_response_vertex(spectra, fields),
                    compute_contraction(name[0], fields[0]),
                    compute_contraction(name[1], fields[1]),
                )
    return couplings


def _combine_groups(group_noise: Sequence[SpectraByName]) -> dict[str, Array]:
    """Merge the noise spectra of independent groups, combining "mv" by inverse variance."""
    merged = {name: values for group in group_noise for name, values in group.items()}
    return merged | {"mv": combine_noise_spectra([group["mv"] for group in group_noise])}


class _Delenser:
    """Computes the spectra that remain after a Wiener-filtered lensing map is removed."""

    def __init__(
        self,
        grid: WignerGrid,
        lensed: SpectraByName,
        unlensed: SpectraByName,
        filters: SpectraByName,
    ) -> None:
        self._grid = grid
        self._lensed = lensed
        self._unlensed = unlensed
        self._filters = filters
        self._ell = np.arange(grid.lmax + 1.0)
        self._total_change = self._compute_linear_change(dict.fromkeys(filters, 1.0), lensed["pp"])

    def _compute_linear_change(
        self, filters: Mapping[str, Array | float], potential: Array
    ) -> SpectraByName:
        """Return the change of the filtered unlensed spectra, to first order in `potential`."""
        ones = np.ones_like(self._ell)
        laplacian = self._ell * (self._ell + 1)
        vertices = {
            field: build_lensing_vertex(spin, ones, deflected_leg=2)
            for field, spin in FIELD_SPINS.items()
        }
        sources = {
            name: wiener_filter * self._unlensed[name.replace("b", "e")]
            for name, wiener_filter in filters.items()
        }
        couplings = []
        for name, source in sources.items():
            left = vertices[name[0]]
            right = vertices[name[1]]
            weights = (ones, potential, source)
            couplings.append(Coupling(left, right, weights, _get_parity(name), free_leg=0))
        changes = dict(zip(sources, evaluate_couplings(self._grid, couplings)))
        # Half the variance of the deflection, which sets the power that leaves each multipole.
        half_variance = (2 * self._ell + 1) @ (laplacian * potential) / (8 * np.pi)
        for name, spin_term in (("tt", 0), ("te", 2), ("ee", 4)):
            if name in changes:
                changes[name] -= (laplacian - spin_term) * half_variance * sources[name]
        return changes

    def delens_spectra(self, potential_noise: Array) -> dict[str, Array]:
        """Return the delensed tt, te, ee and bb. For infinite noise, they equal the lensed ones."""
        potential = self._lensed["pp"]
        recovered_fraction = potential / (potential + potential_noise)
        removed = self._compute_linear_change(self._filters, potential * recovered_fraction)
        smoothing_weights = potential * self._ell**5 / (self._ell**2 + PEAK_SMOOTHING_MULTIPOLE**2)
        mean_recovered_fraction = smoothing_weights @ recovered_fraction / smoothing_weights.sum()
        delensed = {}
        for name in ("tt", "te", "ee"):
            first_order = self._unlensed[name] + self._total_change[name]
            # The higher orders, known from the lensed spectra, scale as the residual squared.
            higher_orders = self._lensed[name] - first_order
            residual_fraction = 1 - mean_recovered_fraction * self._filters[name]
            delensed[name] = first_order - removed[name] + residual_fraction**2 * higher_orders
        return delensed | {"bb": self._subtract_b_modes(removed["bb"])}

    def delens_b_modes(self, potential_noise: Array) -> Array:
        """Return only the delensed bb."""
        potential = self._lensed["pp"]
        recovered_potential = potential**2 / (potential + potential_noise)
        removed = self._compute_linear_change({"bb": self._filters["bb"]}, recovered_potential)
        return self._subtract_b_modes(removed["bb"])

    def _subtract_b_modes(self, removed_power: Array) -> Array:
        """Return the lensed bb without `removed_power`, which is a first-order estimate."""
        # B modes from multipoles beyond the grid are in the lensed spectrum, and stay there.
        lensing_power = self._lensed["bb"] - self._unlensed["bb"]
        total_power = np.maximum(self._total_change["bb"], lensing_power)
        removed_fraction = removed_power / np.maximum(total_power, 1e-300)
        return self._lensed["bb"] - removed_fraction.clip(0, 1) * lensing_power
