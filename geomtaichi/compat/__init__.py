"""Other libraries' interfaces on top of geomtaichi."""
