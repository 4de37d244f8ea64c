"""All Taichi code. Private: use it through `geomtaichi`."""
