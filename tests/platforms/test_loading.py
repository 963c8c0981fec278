"""Generated code loads wherever the system happens to map it."""

import subprocess
import sys

import numpy as np
import pytest
from llvmlite import binding as llvm
from support.graphs import MOBILENET

from convopt.codegen import ir
from convopt.codegen.code import Code
from convopt.codegen.machine_code import compile_module, cross_compile
from convopt.codegen.sections import in_one_section
from convopt.codegen.values import ADDRESS, F32, VOID
from convopt.executors.native.runtime_code import emit_runtime
from convopt.targets import find_target, host_target

TABLE = np.arange(1000, 1064, dtype=np.float32)


def module_with_data(target):
    """It has the runtime, constants of every kind, and a frame of many pages."""
    module = ir.Module()
    emit_runtime("runtime", target, module, states=2)
    code = Code(module, "function", [ADDRESS], target)
    data, frame = code.parameters[0].to(F32), code.stack(1 << 14)
    for index in code.range(0, 60):
        value = (code.table(TABLE) + index).load(code.lanes) * 1.2345
        (frame + index * 200).store(value, code.opaque_true_mask() & code.first_lanes(index))
    code.copy(frame, data, 1 << 14, whole=True)
    code.finish()
    return module


def sections_of(image):
    sections = llvm.ObjectFileRef.from_data(image).sections()
    return {section.name(): section.data() for section in sections if section.size()}


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v4", "cortex-a76"])
def test_an_object_refers_to_nothing_outside_its_one_section(name, system):
    target = find_target(name)
    assert {b".rodata", b".data"} < {*sections_of(cross_compile(module_with_data(target), target))}

    sections = sections_of(compile_module(module_with_data(target), target, system))
    assert {*sections} == {b".text", b".rela.text", b".symtab", b".strtab"}
    assert sections[b".text"].index(TABLE.tobytes()) % 64 == 0
    homes = np.frombuffer(sections[b".symtab"], "<u2")[3::12]
    wanted = np.frombuffer(sections[b".rela.text"], "<u4")[3::6]
    assert len({*homes[wanted]} - {0}) == len({*homes[wanted]}) == 1  # 0 is another library


def test_a_call_to_a_library_is_refused():
    module, target = ir.Module(), host_target()
    code = Code(module, "function", [], target)
    module.declarations["abort"] = "declare void @abort()"
    code.builder.call(ir.symbol("abort"), VOID)
    code.finish()
    with pytest.raises(AssertionError, match="must not call a library"):
        in_one_section(cross_compile(module, target))


@pytest.mark.thorough
def test_sessions_are_made_beside_huge_arrays():
    # The arrays are never touched, so they take addresses but no memory.
    script = f"""
import convopt, numpy as np
kept = [np.empty(5 << 29, np.uint8)]
compiled = convopt.compile({str(MOBILENET)!r})
for count in range(60):
    kept.append(compiled.session())
    if count % 20 == 0:
        kept.append(np.empty(5 << 29, np.uint8))
kept[-1].run(None, {{"image": np.zeros((1, 3, 96, 96), np.float32)}})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
