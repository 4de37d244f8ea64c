"""Rigid and similarity registration. docs/registration.md describes the method."""

from geomtaichi.registration.result import Registration
from geomtaichi.registration.solver import register

__all__ = ["Registration", "register"]
