"""From a generated module to object code, and from object code to callable addresses."""

import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from llvmlite import binding as llvm
from llvmlite import ir

from convopt.codegen.sections import in_one_section
from convopt.support.interrupts import uninterrupted
from convopt.targets import Target

# By library, its tracker and its engine. The garbage collector would free these in any thread at
# any moment, so they are kept until the next library is loaded.
_loaded: dict["weakref.ref[Library]", tuple[llvm.ResourceTracker, llvm.LLJIT]] = {}
_dropped: list["weakref.ref[Library]"] = []


def compile_module(module: ir.Module, target: Target, system: str = sys.platform) -> bytes:
    """Object code for a `Library`. The caller has checked that `target` runs here.

    It is ELF on every system, since LLVM loads that everywhere, but keeps the system's conventions.
    """
    if system == "win32":
        _follow_windows_conventions(module, target)
    features: tuple[str, ...] = ()
    if target.architecture == "aarch64" and system != "linux":
        # macOS and Windows keep x18 for themselves, and require x29 to be the frame pointer.
        features = ("reserve-x18",)
        for function in module.functions:
            set.add(function.attributes, '"frame-pointer"="non-leaf"')
    return in_one_section(_compile(module, target, features))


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


@uninterrupted
def _compile(
    module: ir.Module, target: Target, features: tuple[str, ...] = (), *, as_assembly: bool = False
) -> bytes:
    # An in-order core stalls on a load of two vectors, but can overlap two loads of one.
    tuning = ("slow-paired-128",) if target.architecture == "aarch64" else ()
    machine = _target_machine(target.architecture, target.features + tuning + features)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    with llvm.create_context() as context, llvm.parse_assembly(str(module), context) as parsed:
        parsed.verify()  # LLVM aborts the process on invalid code that gets past this point
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        _passes().run(parsed, llvm.create_pass_builder(machine, options))
        return bytes(
            machine.emit_assembly(parsed).encode() if as_assembly else machine.emit_object(parsed)
        )


class Library:
    """Loaded object code. Its addresses are valid for as long as it lives."""

    @uninterrupted
    def __init__(self, objects: Mapping[str, bytes], *more_symbols: str) -> None:
        """`objects` are keyed by the symbol that each defines."""
        _unload_dropped()
        symbols, builder = (*objects, *more_symbols), llvm.JITLibraryBuilder().add_current_process()
        for image in objects.values():
            builder.add_object_img(image)
        for symbol in symbols:
            builder.export_symbol(symbol)
        # One engine a library: a shared engine keeps some memory of each, for ever.
        engine = llvm.create_lljit_compiler(_engine_machine(llvm.get_process_triple()))
        tracker = builder.link(engine, "convopt")
        _loaded[weakref.ref(self, _dropped.append)] = tracker, engine
        self._addresses = {symbol: int(tracker[symbol]) for symbol in symbols}

    def address(self, symbol: str) -> int:
        return self._addresses[symbol]


def _unload_dropped() -> None:
    with suppress(IndexError):
        while True:
            for resource in _loaded.pop(_dropped.pop()):
                resource.close()


@cache
def _passes() -> llvm.ModulePassManager:
    """Made once, since llvmlite never frees one."""
    # Kernels arrive vectorised and unrolled, so the full pipeline would only cost time.
    passes = llvm.create_new_module_pass_manager()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    return passes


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
def _engine_machine(triple: str) -> llvm.TargetMachine:
    """An engine generates a few functions of its own. These get 64-bit references, in ELF."""
    _initialise()
    return llvm.Target.from_triple(
        triple if "linux" in triple else f"{triple}-elf"
    ).create_target_machine(reloc="static", codemodel="large", jit=True)
