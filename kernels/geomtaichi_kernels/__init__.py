"""All Taichi code. Private: use it through `geomtaichi`."""

# Taichi must be imported quietly, before any module here imports it in the plain way.
from geomtaichi_kernels.runtime import compiler as compiler
