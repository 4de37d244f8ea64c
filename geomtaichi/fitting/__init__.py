"""Rigid and non-rigid fitting by Gauss-Newton. docs/fitting.md describes the methods."""

from geomtaichi.fitting.nonrigid import FitStep, MeshFit, fit_mesh
from geomtaichi.fitting.rigid import Registration, register

__all__ = ["FitStep", "MeshFit", "Registration", "fit_mesh", "register"]
