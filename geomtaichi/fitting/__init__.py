"""Solvers that deform a mesh: onto a target, down a loss, or out of a collision."""

from geomtaichi.fitting.optimizer import MeshOptimizer
from geomtaichi.fitting.solver import FitStep, MeshFit, fit_mesh
from geomtaichi.fitting.untangling import Untangled, untangle

__all__ = ["FitStep", "MeshFit", "MeshOptimizer", "Untangled", "fit_mesh", "untangle"]
