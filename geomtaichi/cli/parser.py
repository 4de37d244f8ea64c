"""The command's arguments."""

import argparse
from collections.abc import Callable, Sequence
from typing import NoReturn

from geomtaichi import __version__
from geomtaichi.cli import commands
from geomtaichi.cli.check import check


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"geomtaichi: error: {message} (see {self.prog} --help)\n")


def _starts(text: str) -> int | str:
    try:
        return text if text == "features" else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number or features, got {text!r}") from None


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="geomtaichi", description="Reconstruct, fit, align, compare and check meshes and clouds."
    )
    parser.add_argument("--version", action="version", version=f"geomtaichi {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(
        run: Callable[[argparse.Namespace], commands.Report], source: str, compares: bool = True
    ) -> Callable[..., object]:
        sub = subparsers.add_parser(
            run.__name__, help=run.__doc__, description=run.__doc__, allow_abbrev=False
        )
        sub.set_defaults(run=run, target=None, initial=None, output=None, columns=None, target_columns=None)
        sub.add_argument("source", help=source)
        if compares:
            sub.add_argument("target", help="a mesh or cloud file")
            tables = sub.add_argument_group("tables").add_argument
            tables(
                "--columns", metavar="X,Y,Z", help="the columns of x, y and z, by name or by number from 0"
            )
            tables("--target-columns", metavar="X,Y,Z", help="the same for the target, if it differs")
        shared = sub.add_argument_group("reporting and device").add_argument
        shared("--json", action="store_true", help="print the report as JSON")
        shared("--plot", metavar="PICTURE", help="save a picture of the result, such as out.png")
        shared(
            "--up", choices=["x", "y", "z"], default="z", help="the axis that points up in it (default: z)"
        )
        shared("-q", "--quiet", action="store_true", help="show no progress")
        shared("--device", default="cpu", help="such as cuda (default: cpu)")
        return sub.add_argument

    outliers = "the distance at which outliers begin (default: estimated)"

    add = command(
        commands.fit, "the mesh file to deform, or sphere, or sphere:LEVEL (the default level is 4)"
    )
    add("-o", "--output", metavar="FILE", required=True, help="where to save the fitted mesh")
    add(
        "--regularizer",
        choices=["laplacian", "arap"],
        help="(default: laplacian for sphere, else arap)",
    )
    add("--partial", choices=["source", "target"], help="which of the two covers only part of the other")
    add("--stiffness", type=float, default=1.0, metavar="X", help="raise it for noisy targets (default: 1)")
    add("--steps", type=int, default=30, metavar="N", help="annealing steps (default: 30)")
    add("--scale", type=float, metavar="D", help=outliers)
    add("--no-align", action="store_true", help="start from the source where it is")
    add("--allow-intersections", action="store_true", help="do not keep the mesh from crossing itself")

    add = command(commands.reconstruct, "a cloud or mesh file", compares=False)
    add("-o", "--output", metavar="FILE", required=True, help="where to save the mesh")
    add("--edge-length", type=float, metavar="D", help="of the mesh (default: by the spacing of the points)")
    add("--faces", type=int, metavar="N", help="about how many faces to make instead")
    add("--columns", metavar="X,Y,Z", help="a table's columns of x, y and z, by name or by number from 0")

    add = command(commands.register, "the scan to move: a cloud or mesh file")
    add("-o", "--output", metavar="FILE", help="where to save the moved scan")
    add(
        "--starts",
        type=_starts,
        default=1,
        metavar="N",
        help="how many poses to try, or features to find the pose with no guess (default: 1)",
    )
    add("--initial", metavar="FILE", help="a 4x4 transform to start from, as text or as the JSON report")
    add("--similarity", action="store_true", help="find a uniform scaling too")
    add("--scale", type=float, metavar="D", help=outliers)

    add = command(commands.distance, "a mesh or cloud file")
    add("--samples", type=int, default=100_000, metavar="N", help="points taken on a mesh (default: 100000)")
    add(
        "--scores",
        type=float,
        nargs="*",
        metavar="D",
        help="add the papers' scores, with an F-score at each distance D",
    )

    command(check, "a mesh file", compares=False)
    return parser.parse_args(argv)
