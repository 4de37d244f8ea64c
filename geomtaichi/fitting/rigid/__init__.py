"""Rigid and similarity registration. docs/registration.md describes the method."""

from geomtaichi.fitting.rigid.result import Registration
from geomtaichi.fitting.rigid.solver import register

__all__ = ["Registration", "register"]
