# Compares a finished chain with Fisher and DALI. Run hz_lcdm.yaml first.
# There is no `output:`, since Cobaya would write over the files there.
likelihood: {one: }
force: true  # Lets Cobaya replace its own record of this job on a rerun.
sampler:
  cobaya_dali.Compare:
    tensors: chains/hz_lcdm.tensors.npz
    chain: chains/hz_lcdm
    results: chains/hz_compare
