# A likelihood from precomputed tensors (Ryan et al. 2022, Eq. 3). It needs no theory code.
# Its parameters are those named in the file; give each a prior or a value under `params`.

# A .tensors.npz file, or a Fisher matrix or .covmat file from another code.
tensors:
# fisher or covariance: what a matrix file holds. By default this is inferred from its name and
# title line.
kind:
# {parameter: value}, for a matrix whose files give none, such as a .covmat.
fiducial:
# fisher, doublet or triplet; by default, all that the file holds.
order:
# Parameters that were fixed when the tensors were made, but on which their data do not depend.
# Only these may now be sampled, or fixed at another value.
independent_of:
# Evaluations per second.
speed: 100000
