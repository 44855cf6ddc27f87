"""Build LLVM IR for float vectors with Python operators, and compile it to machine code."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partialmethod
from typing import Any

import numpy as np
from llvmlite import binding, ir

FLOAT, INDEX, POINTER = ir.FloatType(), ir.IntType(64), ir.PointerType()
_INT32 = ir.IntType(32)
_kernel_names = (f"kernel_{kernel_index}" for kernel_index in itertools.count())


@dataclass(frozen=True)
class Processor:
    """An LLVM target CPU and its feature flags."""

    name: str
    features: str

    @property
    def lanes(self) -> int:
        """Return the number of floats in a vector register."""
        return 16 if "+avx512f" in self.features else 8 if "+avx2" in self.features else 4


@cache
def get_host_processor() -> Processor:
    return Processor(binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())


class Value:
    """An integer, pointer or vector SSA value in the function under construction."""

    def __init__(self, builder: ir.IRBuilder, ir_value: Any) -> None:
        self._builder = builder
        self.ir_value = ir_value

    def make_operand(self, operand: "Value | float") -> "Value":
        """Return `operand` as a `Value`, converting a scalar to a constant of this value's type."""
        if isinstance(operand, Value):
            return operand
        return self._wrap_value(_make_constant(self.ir_value.type, operand))

    def _emit_arithmetic(
        self, instruction_name: str, operand: "Value | float", *, is_reflected: bool = False
    ) -> "Value":
        operands = [self.ir_value, self.make_operand(operand).ir_value][
            :: -1 if is_reflected else 1
        ]
        if _get_element_type(self.ir_value.type) == FLOAT:
            # No fast-math: LLVM may contract to FMA, but must preserve NaN and evaluation order.
            return self._wrap_value(
                getattr(self._builder, "f" + instruction_name)(*operands, flags=["contract"])
            )
        return self._wrap_value(getattr(self._builder, instruction_name)(*operands))

    def _emit_comparison(self, predicate: str, operand: "Value | float") -> "Value":
        is_float = _get_element_type(self.ir_value.type) == FLOAT
        emit_compare_instruction = (
            self._builder.fcmp_ordered if is_float else self._builder.icmp_signed
        )
        return self._wrap_value(
            emit_compare_instruction(predicate, self.ir_value, self.make_operand(operand).ir_value)
        )

    __add__ = __radd__ = partialmethod(_emit_arithmetic, "add")
    __mul__ = __rmul__ = partialmethod(_emit_arithmetic, "mul")
    __sub__ = partialmethod(_emit_arithmetic, "sub")
    __rsub__ = partialmethod(_emit_arithmetic, "sub", is_reflected=True)
    __truediv__ = partialmethod(_emit_arithmetic, "div")
    __rtruediv__ = partialmethod(_emit_arithmetic, "div", is_reflected=True)
    __and__ = partialmethod(_emit_arithmetic, "and_")
    __lshift__ = partialmethod(_emit_arithmetic, "shl")
    __rshift__ = partialmethod(_emit_arithmetic, "ashr")
    __lt__ = partialmethod(_emit_comparison, "<")
    __le__ = partialmethod(_emit_comparison, "<=")
    __gt__ = partialmethod(_emit_comparison, ">")
    __ge__ = partialmethod(_emit_comparison, ">=")

    def __neg__(self) -> "Value":
        return self._wrap_value(self._builder.fneg(self.ir_value))

    def replace_where(self, condition: "Value", replacement: "Value | float") -> "Value":
        """Select `replacement` where `condition` is true, else `self`.

        Comparisons with NaN are false.
        """
        return self._wrap_value(
            self._builder.select(
                condition.ir_value, self.make_operand(replacement).ir_value, self.ir_value
            )
        )

    def sqrt(self) -> "Value":
        return self._call_intrinsic(
            f"sqrt.v{self.ir_value.type.count}f32", self.ir_value.type, self.ir_value
        )

    def round_to_float32(self) -> "Value":
        """Round this vector to float32, which prevents FMA contraction with a later addition."""
        intrinsic_name = f"arithmetic.fence.v{self.ir_value.type.count}f32"
        return self._call_intrinsic(intrinsic_name, self.ir_value.type, self.ir_value)

    def bitcast(self) -> "Value":
        """Reinterpret a float vector as int32, or an int32 vector as float."""
        element_type = _INT32 if self.ir_value.type.element == FLOAT else FLOAT
        return self._wrap_value(
            self._builder.bitcast(
                self.ir_value, ir.VectorType(element_type, self.ir_value.type.count)
            )
        )

    def shuffle(self, second_vector: "Value", lane_indices: Sequence[int]) -> "Value":
        """Return the lanes at `lane_indices` in the concatenation of `self` and `second_vector`."""
        shuffle_mask = ir.Constant(ir.VectorType(_INT32, len(lane_indices)), list(lane_indices))
        return self._wrap_value(
            self._builder.shuffle_vector(self.ir_value, second_vector.ir_value, shuffle_mask)
        )

    def to_lane_mask(self, lane_count: int) -> "Value":
        """Return the mask of the first n lanes, where n is this integer value."""
        ir_type = ir.VectorType(_INT32, lane_count)
        active_lane_count = self._builder.trunc(
            self.replace_where(self > lane_count, lane_count).ir_value, _INT32
        )
        count_vector = self._wrap_value(
            self._builder.bitcast(active_lane_count, ir.VectorType(_INT32, 1))
        )
        return count_vector.shuffle(count_vector, [0] * lane_count) > self._wrap_value(
            ir.Constant(ir_type, list(range(lane_count)))
        )

    def gep(self, index: "Value | int", element_type: Any = FLOAT) -> "Value":
        """Return this pointer offset by `index` elements (LLVM's `getelementptr`)."""
        ir_index = index.ir_value if isinstance(index, Value) else ir.Constant(INDEX, index)
        return self._wrap_value(
            self._builder.gep(self.ir_value, [ir_index], source_etype=element_type)
        )

    def load_element(self, index: "Value | int", element_type: Any = INDEX) -> "Value":
        return self._wrap_value(
            self._builder.load(self.gep(index, element_type).ir_value, typ=element_type)
        )

    def load(self, lane_count: int, mask: "Value | None" = None) -> "Value":
        """Load a vector from this pointer. Lanes outside `mask` are not read, and are zero."""
        vector_type = ir.VectorType(FLOAT, lane_count)
        if mask is None:
            return self._wrap_value(self._builder.load(self.ir_value, align=4, typ=vector_type))
        operands = self.ir_value, _INT32(4), mask.ir_value, ir.Constant(vector_type, None)
        return self._call_intrinsic(f"masked.load.v{lane_count}f32.p0", vector_type, *operands)

    def load_broadcast(self, lane_count: int) -> "Value":
        """Load one float from this pointer and broadcast it to every lane."""
        single_lane_vector = self.load(1)
        return single_lane_vector.shuffle(single_lane_vector, [0] * lane_count)

    def store(self, vector: "Value", mask: "Value | None" = None) -> None:
        if mask is None:
            self._builder.store(vector.ir_value, self.ir_value, align=4)
            return
        intrinsic_name = f"masked.store.v{vector.ir_value.type.count}f32.p0"
        self._call_intrinsic(
            intrinsic_name, ir.VoidType(), vector.ir_value, self.ir_value, _INT32(4), mask.ir_value
        )

    def prefetch(self) -> None:
        """Prefetch the cache line at this pointer, which need not be a valid address."""
        self._call_intrinsic("prefetch.p0", ir.VoidType(), self.ir_value, *map(_INT32, (0, 2, 1)))

    def _call_intrinsic(self, intrinsic_name: str, return_type: Any, *operands: Any) -> "Value":
        signature = ir.FunctionType(return_type, [operand.type for operand in operands])
        function = self._builder.module.declare_intrinsic(f"llvm.{intrinsic_name}", fnty=signature)
        return self._wrap_value(self._builder.call(function, operands))

    def _wrap_value(self, ir_value: Any) -> "Value":
        return Value(self._builder, ir_value)


class Function:
    """An LLVM function under construction, which returns void."""

    def __init__(self, *parameter_types: Any) -> None:
        function = ir.Function(
            ir.Module(), ir.FunctionType(ir.VoidType(), parameter_types), next(_kernel_names)
        )
        function.attributes.add("nounwind")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.parameters = [Value(self._builder, ir_value) for ir_value in function.args]

    def make_splat(self, lane_count: int, scalar: float) -> Value:
        return Value(self._builder, _make_constant(ir.VectorType(FLOAT, lane_count), scalar))

    def allocate_pointers(self, pointer_count: int) -> Value:
        """Allocate `pointer_count` pointers on the call stack, and return the base address."""
        # Convert through an integer, since llvmlite 0.45 cannot cast to an opaque pointer.
        address = self._builder.ptrtoint(self._builder.alloca(INDEX, pointer_count), INDEX)
        return Value(self._builder, self._builder.inttoptr(address, POINTER))

    def emit_loop(
        self,
        stop: Value,
        emit_body: Callable[..., Sequence[Value] | None],
        *carried_values: Value,
        start: Value | int = 0,
        step: int = 1,
    ) -> list[Value]:
        """Emit the loop `carried_values = emit_body(index, *carried_values)`; return its result."""
        builder = self._builder
        preheader_block = self._builder.block
        header_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
        builder.branch(header_block)
        builder.position_at_end(header_block)
        initial_values = [stop.make_operand(start), *carried_values]
        index, *carried_phis = phis = [
            Value(builder, builder.phi(initial_value.ir_value.type))
            for initial_value in initial_values
        ]
        builder.cbranch((index < stop).ir_value, body_block, exit_block)
        builder.position_at_end(body_block)
        updated_values = emit_body(index, *carried_phis) or ()
        for phi, initial_value, updated_value in zip(
            phis, initial_values, [index + step, *updated_values], strict=True
        ):
            phi.ir_value.add_incoming(initial_value.ir_value, preheader_block)
            phi.ir_value.add_incoming(updated_value.ir_value, builder.block)
        builder.branch(header_block)
        builder.position_at_end(exit_block)
        return carried_phis

    def emit_call(self, address: Value, *arguments: Value) -> None:
        signature = ir.FunctionType(
            ir.VoidType(), [argument.ir_value.type for argument in arguments]
        )
        callee = self._builder.inttoptr(address.ir_value, signature.as_pointer())
        self._builder.call(callee, [argument.ir_value for argument in arguments])

    def compile_machine_code(self, processor: Processor) -> int:
        """Compile the function and return the address of its machine code."""
        self._builder.ret_void()
        target_machine, linker = _get_llvm_backend(processor)
        module = binding.parse_assembly(str(self._builder.module))
        linker.add_object_file(binding.ObjectFileRef.from_data(target_machine.emit_object(module)))
        linker.finalize_object()
        return linker.get_function_address(self._builder.function.name)


@cache
def _get_llvm_backend(processor: Processor) -> tuple[Any, Any]:
    """Return the target machine and the linker, which owns the machine code until process exit."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    target_machine = target.create_target_machine(
        processor.name, processor.features, opt=1, jit=True
    )
    return target_machine, binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine)


def _get_element_type(ir_type: Any) -> Any:
    return ir_type.element if isinstance(ir_type, ir.VectorType) else ir_type


def _make_constant(ir_type: Any, scalar: float) -> Any:
    return ir.Constant(
        ir_type, float(np.float32(scalar)) if _get_element_type(ir_type) == FLOAT else scalar
    )
