"""From a generated module to object code, and from object code to callable addresses."""

import os
import sys
import threading
from collections.abc import Mapping
from functools import cache

from llvmlite import binding as llvm
from llvmlite import ir

from convopt.codegen.sections import in_one_section
from convopt.targets import Target

# LLVM is used by one thread at a time, and never across a fork: a child would inherit its locks.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def compile_module(module: ir.Module, target: Target, system: str = sys.platform) -> bytes:
    """Object code for a `Library`. The caller has checked that `target` runs here.

    It is ELF on every system, since LLVM loads that everywhere, but keeps the system's conventions.
    """
    if system == "win32":
        _follow_windows_conventions(module, target)
    keeps_x18 = target.architecture == "aarch64" and system != "linux"  # the system's register
    return in_one_section(_compile(module, target, ("reserve-x18",) * keeps_x18))


def cross_compile(module: ir.Module, target: Target, *, as_assembly: bool = False) -> bytes:
    """An ELF object for Linux on `target`, whatever this process runs on."""
    return _compile(module, target, as_assembly=as_assembly)


def _follow_windows_conventions(module: ir.Module, target: Target) -> None:
    """LLVM's own Windows target would call a library to grow the stack for a large frame."""
    convention = "win64cc" if target.architecture == "x86_64" else ""
    for function in module.functions:
        if not function.is_declaration:
            function.calling_convention = convention
            set.add(function.attributes, '"probe-stack"="inline-asm"')
        for call in (
            instruction for block in function.blocks for instruction in block.instructions
        ):
            if isinstance(call, ir.CallInstr) and not call.callee.name.startswith("llvm."):
                call.cconv = convention


def _compile(
    module: ir.Module, target: Target, features: tuple[str, ...] = (), *, as_assembly: bool = False
) -> bytes:
    with _lock:
        # An in-order core stalls on a load of two vectors, but can overlap two loads of one.
        tuning = ("slow-paired-128",) if target.architecture == "aarch64" else ()
        machine = _target_machine(target.architecture, target.features + tuning + features)
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
            parsed.verify()  # LLVM aborts the process on invalid code that gets past this point
            # Kernels arrive vectorised and unrolled, so the full pipeline would only cost time.
            passes = llvm.create_new_module_pass_manager()
            passes.add_instruction_combine_pass()
            passes.add_simplify_cfg_pass()
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            passes.run(parsed, llvm.create_pass_builder(machine, options))
            return bytes(
                machine.emit_assembly(parsed).encode()
                if as_assembly
                else machine.emit_object(parsed)
            )


class Library:
    """Loaded object code. Its addresses are valid for as long as it lives."""

    def __init__(self, objects: Mapping[str, bytes], *more_symbols: str) -> None:
        """`objects` are keyed by the symbol that each defines."""
        with _lock:
            # One engine a library: a shared engine keeps some memory of each, for ever.
            self._engine = llvm.create_lljit_compiler(_engine_machine())
            builder = llvm.JITLibraryBuilder().add_current_process()
            for image in objects.values():
                builder.add_object_img(image)
            for symbol in (*objects, *more_symbols):
                builder.export_symbol(symbol)
            self._tracker = builder.link(self._engine, "convopt")

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _target_machine(architecture: str, features: tuple[str, ...]) -> llvm.TargetMachine:
    _initialise()
    return llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


@cache
def _engine_machine() -> llvm.TargetMachine:
    """An engine generates a few functions of its own. These get 64-bit references, in ELF."""
    _initialise()
    triple = llvm.get_process_triple() + "-elf" * (sys.platform in ("win32", "darwin"))
    return llvm.Target.from_triple(triple).create_target_machine(
        reloc="static", codemodel="large", jit=True
    )
