"""Translate PTX to C, with a function for each entry that runs one thread: translate.py IN.ptx OUT.so

An instruction, a modifier or a directive that is not listed here is an error.
"""

import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

TYPES = {f"{kind}{bits}" for kind in "bus" for bits in (8, 16, 32, 64)} | {"f32", "f64", "pred"}
SPECIAL = {"%tid.x": "thread", "%ntid.x": "threads", "%ctaid.x": "block", "%nctaid.x": "blocks"}
FLOAT = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}",
    "rcp": "1 / {0}", "abs": "fabs{f}({0})", "sqrt": "sqrt{f}({0})", "rsqrt": "1 / sqrt({0})",
    "fma": "fma{f}({0}, {1}, {2})", "min": "fmin{f}({0}, {1})", "max": "fmax{f}({0}, {1})",
    "copysign": "copysign{f}({1}, {0})", "ex2": "exp2({0})", "lg2": "log2({0})",
}  # fmt: skip
INTEGER = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "mad": "{0} * {1} + {2}", "neg": "-{0}",
    "div": "{1} ? {0} / {1} : -1", "rem": "{1} ? {0} % {1} : {0}", "abs": "{0} < 0 ? -{0} : {0}",
    "and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "not": "~{0}",
    "min": "{0} < {1} ? {0} : {1}", "max": "{0} > {1} ? {0} : {1}",
    "exch": "{1}", "cas": "{0} == {1} ? {2} : {0}",
    "popc": "__builtin_popcountll({0})", "clz": "{0} ? __builtin_clzll({0}) - (64 - {bits}) : {bits}",
}  # fmt: skip
COMPARE = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUND = {"rzi": "trunc", "rmi": "floor", "rpi": "ceil", "rni": "rint"}


class Unknown(Exception):
    """The emulator does not know this PTX."""


def register(operand: str) -> str:
    if operand in SPECIAL:
        return f"BITS({SPECIAL[operand]})"
    if re.fullmatch(r"%(SPL?|[a-z]+\d+)", operand):
        return f"r_{operand[1:]}"
    if re.fullmatch(r"0[fd][0-9A-F]+", operand):
        return f"BITS(0x{operand[2:]})"
    if re.fullmatch(r"-?\d+", operand):
        return f"BITS({operand}ull)"
    if re.fullmatch(r"\w+_param_0|__local_depot\d+", operand):
        return "BITS(depot)" if operand.startswith("__local") else "BITS(parameter)"
    raise Unknown(f"operand {operand}")


class Instruction:
    """One line, such as `add.ftz.f32 %f1, %f2, %f3`. Whoever translates it must take every modifier."""

    def __init__(self, text: str) -> None:
        head, _, rest = text.partition(" ")
        self.name, *suffixes = head.split(".")
        self.types = [suffix for suffix in suffixes if suffix in TYPES]
        self.modifiers = [suffix for suffix in suffixes if suffix not in TYPES]
        self.operands = re.findall(r"\{.*?\}|[^, ]+", rest)
        self.type = self.types[0].replace("b", "u") if self.types else ""
        self.bits = int(self.type[1:]) if self.type[1:].isdigit() else 1
        self.flush = bool(self.take("ftz"))

    def take(self, *choices: str) -> str | None:
        found = next((modifier for modifier in self.modifiers if modifier in choices), None)
        if found:
            self.modifiers.remove(found)
        return found

    def read(self, place: int, kind: str = "") -> str:
        kind = kind.replace("b", "u") or self.type
        if kind == "pred":
            return f"({register(self.operands[place])}.u8 & 1)"
        value = f"{register(self.operands[place])}.{kind}"
        return f"FLUSH({value})" if self.flush and kind == "f32" else value

    def sources(self) -> list[str]:
        return [self.read(place) for place in range(1, len(self.operands))]

    def write(self, value: str, kind: str = "") -> str:
        kind, target = kind or self.type, register(self.operands[0])
        if kind[0] == "f":
            return f"SET_{kind}({target}, {f'FLUSH({value})' if self.flush and kind == 'f32' else value})"
        return f"{target}.u64 = " + (f"({value}) & 1" if kind == "pred" else f"({kind})({value})")

    def group(self, place: int) -> list[str]:
        return [register(operand) for operand in self.operands[place].strip("{}").split(", ")]

    def pointer(self, place: int, kind: str, count: int = 1) -> str:
        base, _, offset = self.operands[place].strip("[]").partition("+")
        access = f"{register(base)}.u64 + ({offset or 0}), {count * self.bits // 8}"
        private = self.take("global", "local", "param") in ("local", "param")
        address = f"ALIGNED({access})" if private else f"GLOBAL({access}, {self.name})"
        return f"{kind} *p = ({kind} *){address}"


def transfer(op: Instruction) -> str:
    for ignored in ("v2", "v4"), ("nc", "volatile"):
        op.take(*ignored)
    load, kind = op.name == "ld", op.type.replace("f", "u")
    values = op.group(0 if load else 1)
    moves = [
        f"{value}.u64 = p[{i}]" if load else f"p[{i}] = {value}.{kind}" for i, value in enumerate(values)
    ]
    return "; ".join([op.pointer(1 if load else 0, kind, len(values)), *moves])


def atomic(op: Instruction) -> str:
    """Threads run one at a time, so any read and write is atomic."""
    how = op.take("add", "min", "max", "and", "or", "xor", "exch", "cas")
    op.flush = op.type == "f32"
    operands = [
        "FLUSH(old)" if op.flush else "old",
        *(op.read(place) for place in range(2, len(op.operands))),
    ]
    new = (FLOAT if op.type[0] == "f" else INTEGER)[how].format(*operands)
    return (
        f"{op.pointer(1, op.type)}, old = *p; *p = {f'FLUSH({new})' if op.flush else new}; {op.write('old')}"
    )


def move(op: Instruction) -> str:
    op.take("to"), op.take("global", "local")  # There is one address space.
    targets, sources, half = op.group(0), op.group(1), op.bits // 2
    if len(targets) == 2:
        low, high = targets
        return f"u64 x = {sources[0]}.u64; {low}.u64 = (u{half})x; {high}.u64 = (u{half})(x >> {half})"
    if len(sources) == 2:
        return f"{targets[0]}.u64 = {sources[0]}.u{half} | (u64){sources[1]}.u{half} << {half}"
    (target,), (source,) = targets, sources
    return f"{target} = {source}"


def convert(op: Instruction) -> str:
    source, rounding = op.types[1], op.take(*ROUND, "rn")
    x = op.read(1, source)
    x = f"{ROUND[rounding]}({x})" if rounding in ROUND else x
    if op.type[0] == "f" or source[0] != "f":
        return op.write(f"({op.type}){x}")
    top = op.bits - (op.type[0] == "s")  # Floats saturate, and NaN gives zero.
    low, high = (f"-0x1p{top}" if op.type[0] == "s" else "0"), f"0x1p{top}"
    clamped = f"x != x ? 0 : x >= {high} ? {2**top - 1}ull : x <= {low} ? ({op.type}){low} : ({op.type})x"
    return f"f64 x = {x}; {op.write(clamped)}"


def compare(op: Instruction) -> str:
    how = op.take(*COMPARE, *(f"{name}u" for name in COMPARE), "nan", "num")
    (a, b), real = op.sources(), op.type[0] == "f"
    unordered = "(a != a || b != b)" if real else "0"
    if how in ("nan", "num"):
        test = unordered if how == "nan" else f"!{unordered}"
    else:
        test = f"{unordered} ? {int(len(how or '') == 3)} : a {COMPARE[(how or '')[:2]]} b"
    return f"{op.type} a = {a}, b = {b}; {op.write(test, 'pred')}"


def shift(op: Instruction) -> str:
    x, count = op.read(1), op.read(2, "u32")
    beyond = f"{x} >> {op.bits - 1}" if op.type[0] == "s" else "0"
    return op.write(f"{count} >= {op.bits} ? {beyond} : {x} {'<<' if op.name == 'shl' else '>>'} {count}")


def bit_field(op: Instruction) -> str:
    start, length = op.read(2, "u8"), op.read(3, "u8")
    return op.write(f"({op.type[0]}64)((u64){op.read(1)} << (64 - {start} - {length})) >> (64 - {length})")


def arithmetic(op: Instruction) -> str:
    values = op.sources()
    if op.type[0] == "f":
        rough = op.take("approx", "rn", "full") == "approx"
        # Approximations are correctly rounded here, which is the best that a GPU could do.
        if rough and op.name == "div":
            return op.write(f"{values[0]} * FLUSH(1 / {values[1]})")
        if rough and op.type == "f64" and op.flush:
            return op.write(f"UPPER({FLOAT[op.name].format(f'UPPER({values[0]})')})")
        result = FLOAT[op.name].format(*values, f="f" * (op.type == "f32"))
        if op.name in ("min", "max") and op.take("NaN"):
            result = f"isunordered({values[0]}, {values[1]}) ? NAN : {result}"
        return op.write(result)
    part, double = op.take("lo", "hi", "wide"), f"{op.type[0]}{2 * op.bits}"
    if part == "hi" and op.name == "mul":
        return op.write(f"({double}){values[0]} * {values[1]} >> {op.bits}")
    if part == "wide":
        added = f" + {op.read(3, double)}" if op.name == "mad" else ""
        return op.write(f"({double}){values[0]} * {values[1]}{added}", double)
    if part == "hi":
        raise Unknown("modifier hi")
    return op.write(INTEGER[op.name].format(*values, bits=op.bits))


def branch(op: Instruction) -> str:
    op.take("uni")
    return f"goto {op.operands[0].replace('$', '')}"


HANDLERS: dict[str, Callable[[Instruction], str]] = {
    **dict.fromkeys([*FLOAT, *INTEGER], arithmetic),
    "ld": transfer, "st": transfer, "atom": atomic, "mov": move, "cvta": move, "cvt": convert,
    "setp": compare, "shl": shift, "shr": shift, "bfe": bit_field, "bra": branch, "ret": lambda op: "return",
    "selp": lambda op: f"{op.group(0)[0]} = {op.read(3, 'pred')} ? {op.group(1)[0]} : {op.group(2)[0]}",
}  # fmt: skip


def statement(line: str) -> str:
    if found := re.fullmatch(r"\.reg \.\w+ +%(\w+)(?:<(\d+)>)?;", line):
        numbers = range(int(found[2])) if found[2] else [""]
        return f"Register {', '.join(f'r_{found[1]}{number}' for number in numbers)};"
    if found := re.fullmatch(r"\.local \.align \d+ \.b8 +__local_depot\d+\[(\d+)\];", line):
        return f"_Alignas(16) u8 depot[{found[1]}];"
    if line in ("{", "}"):
        return line
    if line.endswith(":"):
        return f"{line.replace('$', '')};"
    if line.startswith(".pragma"):
        return ""
    try:
        negated, guard, text = re.fullmatch(r"(?:@(!?)(%\w+) +)?(\w.*);", line).groups()
        op = Instruction(text)
        code = HANDLERS[op.name](op)
        if op.modifiers:
            raise Unknown(f"modifiers {op.modifiers}")
    except (AttributeError, IndexError, KeyError, ValueError, Unknown) as error:
        raise Unknown(f"the emulator cannot run `{line}`") from error
    return (f"if ({negated}({register(guard)}.u8 & 1)) " if guard else "") + f"{{ {code}; }}"


def inlined(ptx: str) -> str:
    """LLVM leaves the body of a very large loop as a function that is called once. Put it in its place."""
    function = re.search(r"\.func function_body\(.*?\n\{\n(.*?)\n\}\n", ptx, re.DOTALL)
    call = re.search(r" \{ *\n \.reg \.b32 temp_param_reg;.*?function_body,.*?\} *\n", ptx, re.DOTALL)
    if not (function and call):
        return ptx
    arguments = re.findall(r"st\.param\.\w+ +\[param\d\+0\], (\S+);", call[0])
    body = re.sub(r"%([a-z]+[\d<])", r"%own\1", function[1]).replace(" ret;", " bra $returned;")
    body = re.sub(
        r"ld\.param(\.\w+ +\S+) \[function_body_param_(\d)\]",
        lambda m: f"mov{m[1]} {arguments[int(m[2])]}",
        body,
    )
    return ptx.replace(call[0], f" {{\n{body}\n }}\n$returned:\n")


def module(ptx: str) -> str:
    ptx = inlined(re.sub(r"//.*", "", ptx).replace("\t", " "))
    lines = [f'#include "{Path(__file__).resolve().with_name("prelude.h")}"']
    for name, body in re.findall(r"\.entry (\w+)\(.*?\n\{\n(.*?)\n\}\n", ptx, re.DOTALL):
        lines.append(f"void {name}(void *parameter, u32 thread, u32 threads, u32 block, u32 blocks) {{")
        lines += [*map(statement, filter(None, map(str.strip, body.splitlines()))), "}"]
    return "\n".join(lines)


if __name__ == "__main__":
    source, target = sys.argv[1:]
    draft = f"{target}.{os.getpid()}"
    flags = "-O0", "-w", "-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"
    code = module(Path(source).read_text())
    subprocess.run(["cc", *flags, "-x", "c", "-", "-lm", "-o", draft], input=code, text=True, check=True)
    os.replace(draft, target)
