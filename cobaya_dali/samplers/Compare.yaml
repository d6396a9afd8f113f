# Scans precomputed tensors, and compares a finished chain with Fisher and DALI. It calls no
# theory. Give it `likelihood: {one: }` and no `output:`, which Cobaya would write over.
# Priors under `params:` and `prior:` are used in place of the chain's of the same name.
# The chain's own are evaluated only if they are plain arithmetic.

# A .tensors.npz file, or a Fisher matrix from another code.
tensors:
# fisher or covariance: what a matrix file holds. By default this is inferred from its name and
# title line.
kind:
# The root of a Cobaya or GetDist chain. Without one, the tensors are scanned alone.
chain:
# The fraction of each chain file to drop: by default 0.3 of an uncut MCMC chain, else none.
burn_in:
# The prefix of the files written: by default CHAIN_compare, or TENSORS_scan.
results:
# true, false, or the parameters to draw. true draws up to 8, the least Gaussian first.
plots: true
# The random seed for DALI's samples.
seed: 0
