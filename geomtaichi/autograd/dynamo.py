"""Imported only under torch.compile. Dynamo refuses a Function with a `jvp`; AOTAutograd takes it."""

import torch

from geomtaichi.autograd import entry

torch.compiler.allow_in_graph(entry.opaque)
