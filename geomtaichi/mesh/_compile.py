"""Imported only while compiling, as loading Dynamo takes seconds. It refuses to trace a custom jvp."""

import torch

from geomtaichi.mesh.rotations import _apply

torch.compiler.allow_in_graph(_apply)
