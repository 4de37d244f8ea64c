"""Clouds as tables of text, as scanners, scripts and spreadsheets write them."""

from geomtaichi.io.table.reader import read
from geomtaichi.io.table.writer import write_csv, write_pts, write_xyz

__all__ = ["read", "write_csv", "write_pts", "write_xyz"]
