"""Stop with plain advice if this Python cannot run geomtaichi. Any Python 3 can run this file."""

import platform
import sys


def advice(version, system, machine):
    if (system, machine) == ("Darwin", "x86_64"):
        return "Neither Taichi nor its fork has a wheel for an Intel Mac."
    oldest = 12 if machine == "aarch64" else 10
    if (3, oldest) <= version <= (3, 14):
        return None
    return (
        f"geomtaichi needs Python 3.{oldest} to 3.14 here, and this is {version[0]}.{version[1]}. "
        "Install one of those and name it, as in: make demo PYTHON=python3.13"
    )


if __name__ == "__main__":
    sys.exit(advice(sys.version_info[:2], platform.system(), platform.machine()))
