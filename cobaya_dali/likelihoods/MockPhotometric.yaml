# Mock tomographic shear, galaxy clustering and galaxy-galaxy lensing, in Limber's approximation.

# {parameter: value} at which the run's own theory makes the data.
fiducial:
# euclid_pessimistic, euclid_optimistic, lsst_y1 or lsst_y10. It fills in options that are left
# empty, and marginalises its nuisance parameters. Your entries in sources, lenses and nuisance
# are added to its own.
preset:
# The observed fraction of the sky, in (0, 1].
fsky:
# The first multipole; 20 by default.
ell_min:
# The galaxies whose shear is measured, {file: PATH, density: 2, ell_max: 3000}; false for none.
# The file has z, or the edges of a histogram, and then one n(z) for each bin.
# density is in galaxies per arcmin^2 in each bin.
# It and ell_max are one number, or one for each bin. In place of the file,
# {z0: 0.64, alpha: 1.5, z_max: 2.5, edges: [0, 0.7, 2.5], scatter: 0.05} bins z^2 exp(-(z / z0)^alpha)
# by a photometric redshift with errors of scatter (1 + z). `bins: 5` gives equally filled ones,
# `outliers: {share: 0.1, offset: 0.1}` galaxies whose true redshift is higher, and `total_density`
# the density before binning.
sources:
# The galaxies that are counted, likewise. `bias` has the default of each bin's b, or else it is 1.
# With `bias_edges`, b is instead a step in true redshift between consecutive edges, shared by all
# bins.
lenses:
# The dispersion of one component of the ellipticity; 0.26 by default.
shape_noise:
# The defaults of the intrinsic alignments, {A_IA: 1, eta_IA: 0, beta_IA: 0}; otherwise zero.
alignment:
# The redshift at which A_IA is defined; 0.62 by default.
alignment_pivot:
# all is the exact likelihood of every spectrum. A mapping selects a Gaussian likelihood of some, as
# in {shear: all, clustering: auto, galaxy_shear: [[1, 3], [2, 3]]}. Those pairs are [lens, source].
spectra:
# Add the super-sample covariance. It is true by default, except in Euclid's presets.
super_sample:
# Priors for whole families of parameters, which are then sampled: {b: [0.1, 5], m: 0.01}. A number is
# a Gaussian's width, and false fixes them. The families are b, m, dz_source, dz_lens, A_IA, eta_IA
# and beta_IA. The width of a shift is multiplied by one plus its bin's mean redshift.
nuisance:
# Text to put before the names of those parameters, to tell two surveys apart.
prefix:
# The name of a MockCMB likelihood, whose lensing map is then cross-correlated with the galaxies.
cmb:
# The fraction of the sky that both observe. By default, all of the smaller one.
cmb_fsky:
# A name for the patch. Two surveys on the same patch are refused.
sky:
# Evaluations per second.
speed: 500
