"""From the LLVM IR that Taichi writes for a kernel's stages to one object file, which needs no Taichi.

Before it is linked with Taichi's run time, that IR only calls a few of its functions. We define those
ourselves, so the only structures that we share with it are the arguments and the pointer to them.
"""

import re
from typing import Any

from geomtaichi_kernels.runtime import machine
from geomtaichi_kernels.runtime.compiler import NAME, ti
from geomtaichi_kernels.runtime.machine import llvm

# A context is the arguments, scratch for values that pass between stages, the threads, and this one's number.
# A job is the next task, the next thread's number, the end of the tasks, the context and the loop's body.
_RUN_TIME = """
%context = type { ptr, ptr, i32, i32 }
%job = type { i32, i32, i32, ptr, ptr }

define ptr @RuntimeContext_get_runtime(ptr %context) {
  %at = getelementptr %context, ptr %context, i32 0, i32 1
  %scratch = load ptr, ptr %at
  ret ptr %scratch
}
define ptr @get_temporary_pointer(ptr %scratch, i64 %offset) {
  %at = getelementptr i8, ptr %scratch, i64 %offset
  ret ptr %at
}
define i32 @linear_thread_idx(ptr %context) {
  %at = getelementptr %context, ptr %context, i32 0, i32 3
  %number = load i32, ptr %at
  ret i32 %number
}
declare void @abort()
define void @taichi_assert_format(ptr %scratch, i1 %holds, ptr %format, i32 %count, ptr %values) {
  br i1 %holds, label %done, label %fail
fail:
  call void @abort()
  unreachable
done:
  ret void
}

; Threads take tasks one by one and in order, so a task may wait for an earlier one.
define internal void @work(ptr %job) {
start:
  %own = alloca %context
  %numbers = getelementptr %job, ptr %job, i32 0, i32 1
  %number = atomicrmw add ptr %numbers, i32 1 monotonic
  %end.at = getelementptr %job, ptr %job, i32 0, i32 2
  %end = load i32, ptr %end.at
  %shared.at = getelementptr %job, ptr %job, i32 0, i32 3
  %shared = load ptr, ptr %shared.at
  %body.at = getelementptr %job, ptr %job, i32 0, i32 4
  %body = load ptr, ptr %body.at
  %copy = load %context, ptr %shared
  %numbered = insertvalue %context %copy, i32 %number, 3
  store %context %numbered, ptr %own
  %threads = extractvalue %context %copy, 2
  %wanted = icmp slt i32 %number, %threads
  br i1 %wanted, label %next, label %done
next:
  %task = atomicrmw add ptr %job, i32 1 monotonic
  %more = icmp slt i32 %task, %end
  br i1 %more, label %run, label %done
run:
  call void %body(ptr %own, ptr null, i32 %task)
  br label %next
done:
  ret void
}
define internal void @work_range(i64 %first, i64 %past, ptr %job) {
  call void @work(ptr %job)
  ret void
}
declare i32 @torch_parallel_for(i64, i64, i64, ptr, ptr)
declare void @GOMP_parallel(ptr, ptr, i32, i32)

define void @cpu_parallel_range_for(ptr %context, i32 %baked, i32 %begin, i32 %end, i32 %step, i32 %block,
                                    ptr %before, ptr %body, ptr %after, i64 %local) {
start:
  %job = alloca %job, align 64
  %at = getelementptr %context, ptr %context, i32 0, i32 2
  %threads = load i32, ptr %at
  %count = sub i32 %end, %begin
  %several = icmp sgt i32 %count, 1
  %helped = icmp sgt i32 %threads, 1
  %parallel = and i1 %several, %helped
  br i1 %parallel, label %share, label %next
next:
  %task = phi i32 [ %begin, %start ], [ %following, %run ]
  %more = icmp slt i32 %task, %end
  br i1 %more, label %run, label %done
run:
  call void %body(ptr %context, ptr null, i32 %task) noinline
  %following = add i32 %task, 1
  br label %next
share:
  %a = insertvalue %job zeroinitializer, i32 %begin, 0
  %b = insertvalue %job %a, i32 %end, 2
  %c = insertvalue %job %b, ptr %context, 3
  %d = insertvalue %job %c, ptr %body, 4
  store %job %d, ptr %job
  %team = zext i32 %threads to i64
  SHARE
  br label %done
done:
  ret void
}

define void @entry(ptr %arguments, i32 %threads) {
  %scratch = alloca [SCRATCH x i8], align 64
  %context = alloca %context
  %a = insertvalue %context zeroinitializer, ptr %arguments, 0
  %b = insertvalue %context %a, ptr %scratch, 1
  %c = insertvalue %context %b, i32 %threads, 2
  store %context %c, ptr %context
  STAGES
  ret void
}
"""
# Its arithmetic that LLVM has too: the name, the type, the arguments, and LLVM's name and further arguments.
_ARITHMETIC = [
    ("abs_f32", "float", "x", "fabs.f32", ""),
    ("abs_f64", "double", "x", "fabs.f64", ""),
    *((f"abs_{kind}", kind, "x", f"abs.{kind}", ", i1 false") for kind in ("i32", "i64")),
    *((f"{f}_{kind}", kind, "xy", f"s{f}.{kind}", "") for f in ("min", "max") for kind in ("i32", "i64")),
]
# OpenMP always gets its usual team, as it would end the threads that a smaller one leaves out.
_SHARE = {
    "torch_parallel_for": "call i32 @torch_parallel_for(i64 0, i64 %team, i64 1, ptr @work_range, ptr %job)",
    "GOMP_parallel": "call void @GOMP_parallel(ptr @work, ptr %job, i32 0, i32 0)",
    None: "call void @work(ptr %job)",
}
_OURS = re.compile(r"llvm\..*|abort|torch_parallel_for|GOMP_parallel")
_LARGEST_VALUE = 4096  # The bytes that one value between stages may take.


def object_file(stages: list[str], fields: list[str]) -> bytes:
    """Its `entry(arguments, threads)` runs the `stages`. `fields` are the arguments' `struct` formats."""
    _expect(stages, "a stage")
    names = [
        _expect(re.search(r"^define void (@\S+_kernel_\d+_\w+)\(", x, re.M), "a stage")[1] for x in stages
    ]
    offsets = [
        int(x) for text in stages for x in re.findall(r"@get_temporary_pointer\(.*, i64 (\d+)\)", text)
    ]
    ours = (
        _RUN_TIME.replace("SHARE", _SHARE[next(iter(machine.POOL), None)])
        .replace("SCRATCH", str(max(offsets, default=0) + _LARGEST_VALUE))
        .replace("STAGES", "\n".join(f"call void {name}(ptr %context)" for name in names))
    )
    for name, kind, letters, intrinsic, more in _ARITHMETIC:
        given = ", ".join(f"{kind} %{letter}" for letter in letters)
        body = f"%z = call {kind} @llvm.{intrinsic}({given}{more})\nret {kind} %z"
        ours += f"define {kind} @{name}({given}) {{\n{body}\n}}\n"
    target = machine.target()
    module = llvm.parse_assembly(ours + "".join(f"declare void {name}(ptr)\n" for name in names))
    for text in stages:
        stage = llvm.parse_assembly(_with_constant_arguments(text, fields))
        for each in module, stage:
            each.triple, each.data_layout = target.triple, str(target.target_data)
        module.link_in(stage)
    for function in module.functions:
        if function.is_declaration:
            _expect(_OURS.fullmatch(function.name), f"no call to {function.name}")
        elif function.name != "entry":
            function.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.slp_vectorization = True
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)
    return target.emit_object(module)


def _with_constant_arguments(text: str, fields: list[str]) -> str:
    """Check the layout of the arguments, and tell LLVM that no store changes them.

    Otherwise every access to an array would load its address and its shape again.
    """
    # Attributes tie the text to one version of LLVM, and to a generic processor.
    text = re.sub(r"^attributes #.*| #\d+(?=$| \{$)", "", text, flags=re.M)
    text = re.sub(
        r"(%\S+) = bitcast ptr (%\S+) to ptr",
        r"\1 = getelementptr i8, ptr \2",
        str(llvm.parse_assembly(text)),
    )
    for indices in set(re.findall(r"getelementptr %struct\.RuntimeContext\S*, ptr %\S+ (.*)", text)):
        _expect(
            indices == "i32 0, i32 0", "the arguments to be the context's first field, and all that it reads"
        )
    layout = "{ " + ", ".join(map(_type_of, fields)) + " }"
    lines: list[str] = []
    places: set[str] = set()
    for line in text.splitlines():
        if line.startswith("define"):
            places.clear()
            line = re.sub(r"\(ptr (%\w+)", r"(ptr noalias dereferenceable(24) \1", line)
        elif found := re.match(r"\s*(%\S+) = getelementptr (\{.*\}), ptr (%[^\s,]+)", line):
            _expect(found[3] in places or found[2] == layout, f"the arguments {layout}, and not {found[2]}")
            places.add(found[1])
        elif (found := re.match(r"\s*%\S+ = load \w+, ptr (%[^\s,]+)", line)) and found[1] in places:
            line += ", !invariant.load !{}"
        lines.append(line)
    return "\n".join(lines)


def _type_of(field: str) -> str:
    if axes := re.fullmatch(r"0P(\d)iP", field):
        return "{ { " + ", ".join(["i32"] * int(axes[1])) + " }, ptr }"
    return {"i": "i32", "d": "double"}[field]


def _expect(found: Any, what: str) -> Any:
    if not found:
        version = ".".join(map(str, ti.__version__))
        raise RuntimeError(f"geomtaichi cannot read the IR of {NAME} {version}: it expected {what}")
    return found
