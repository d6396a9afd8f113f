# A Gaussian likelihood around any Python function.

# A callable, its import path (module.name) or a lambda in quotes. Its named arguments are the
# parameters, and it returns a vector.
function:
# The directory that contains that module; the working directory by default.
python_path:

# Independent standard deviations, or one for all: numbers, a table's path, or a function of the
# parameters that it names.
errors:
# In place of errors, and in any of the same forms.
covariance:

# The measured vector, as numbers or as the path of a table.
data:
# In place of data, {parameter: value} at which a mock is made.
fiducial:

# Evaluations per second.
speed: -1
