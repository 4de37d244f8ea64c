"""Deforming a mesh onto a target. docs/fitting.md describes the method."""

from geomtaichi.fitting.solver import FitStep, MeshFit, fit_mesh

__all__ = ["FitStep", "MeshFit", "fit_mesh"]
