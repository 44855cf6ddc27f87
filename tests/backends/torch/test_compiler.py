"""Compiled operations compared with torch's, in random layouts and at every vector width."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from stagebench.backends.torch.jit.compiler import fusion
from stagebench.backends.torch.jit.compiler.formulas import FORMULAS
from stagebench.backends.torch.jit.compiler.program import BoundProgram, Program
from stagebench.backends.torch.jit.compiler.tape import Call, Tape
from stagebench.backends.torch.jit.compiler.vectors import Processor, get_host_processor
from stagebench.errors import JitUnsupportedError

aten = torch.ops.aten
NARROWER_PROCESSORS = [Processor("generic", ""), Processor("haswell", "+avx2,+fma")]
PROCESSORS = [
    get_host_processor(),
    *(target for target in NARROWER_PROCESSORS if target.lanes < get_host_processor().lanes),
]
for_each_processor = pytest.mark.parametrize(
    "processor", PROCESSORS, ids=lambda target: f"{target.lanes} lanes"
)
deterministic_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)
lengths = st.sampled_from([1, 2, 3, 5, 16, 19, 33])
shapes = st.lists(lengths, max_size=5).filter(lambda shape: math.prod(shape) < 16_000)


@st.composite
def draw_strided_tensor(draw, shape, *, broadcast=True):
    """Draw a random tensor with a random memory order, padding and broadcast dimensions."""
    dim_order = draw(st.permutations(range(len(shape))))
    strides, storage_size = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in dim_order:
        if not (broadcast and draw(st.integers(0, 5)) == 5):
            strides[dim], storage_size = (
                storage_size,
                storage_size * shape[dim] + draw(st.sampled_from([0, 0, 3])),
            )
    flat_storage = torch.randn(
        storage_size + 1, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))
    )
    return flat_storage.as_strided(shape, strides, 1)


def get_flat_storage(tensor):
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())


def run_compiled(function, *tensors, processor=PROCESSORS[0], fallback_count=0):
    """Record `function` on dummy values, and return the result on `tensors` as replica 1 of 2."""
    dummy_storages = [torch.ones_like(get_flat_storage(tensor))[None] for tensor in tensors]
    dummy_views = [
        storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        for storage, tensor in zip(dummy_storages, tensors, strict=True)
    ]
    program = Program(Tape(lambda: function(*dummy_views)[None], dummy_storages), processor)
    assert sum(isinstance(step, Call) for step in program.steps) == fallback_count
    bound_program = BoundProgram(
        program,
        [
            torch.stack([get_flat_storage(tensor) * math.nan, get_flat_storage(tensor)])
            for tensor in tensors
        ],
    )
    bound_program.run_replicas([torch.Generator()] * 2)
    return bound_program.output[1]


def assert_matches_torch(function, *tensors, atol=1e-5, **options):
    actual = run_compiled(function, *tensors, **options)
    expected = function(*(tensor.double() for tensor in tensors)).to(actual.dtype)
    torch.testing.assert_close(actual, expected, rtol=2e-6, atol=atol, equal_nan=True)


UNARY_OPERATIONS = "abs exp gelu neg reciprocal relu rsqrt sgn sigmoid sign silu sqrt tanh"
BINARY_OPERATIONS = (
    "div maximum mul rsub sigmoid_backward silu_backward gelu_backward tanh_backward"
)
POINTWISE_FUNCTIONS = {
    **{name: lambda a, b, name=name: getattr(aten, name)(b) for name in UNARY_OPERATIONS.split()},
    **{name: getattr(aten, name) for name in BINARY_OPERATIONS.split()},
    "add": lambda a, b: a.add(b, alpha=0.5) + 2,
    "addcmul": lambda a, b: a.addcmul(a, b, value=-1),
    "clamp": lambda a, b: b.clamp(-0.5, 2) + b.clamp(max=1),
    "clamp_min": lambda a, b: b.clamp_min(0.25),
    "hardshrink": lambda a, b: functional.hardshrink(b, 0.5),
    "leaky_relu": lambda a, b: functional.leaky_relu(b, 0.2),
    "leaky_relu_backward": lambda a, b: aten.leaky_relu_backward(a, b, 0.2, False),
    "lerp": lambda a, b: torch.lerp(a, a * 3, b.sigmoid()),
    "pow": lambda a, b: b**2 + b**3,
    "sub": lambda a, b: a.sub(b, alpha=2),
    "threshold_backward": lambda a, b: aten.threshold_backward(a, b, 0),
}


@for_each_processor
@pytest.mark.parametrize("formula_name", FORMULAS)
def test_formula_matches_torch(formula_name, processor):
    operand = torch.cat([torch.linspace(-12, 12, 1001), torch.tensor([0, -80, 80, math.nan])])
    assert_matches_torch(
        POINTWISE_FUNCTIONS[formula_name], operand.cos().nan_to_num(), operand, processor=processor
    )


SMALLEST_SUBNORMAL = 2.0**-149


def assert_same_underflow(actual, expected):
    """Assert that `actual` matches `expected` closely enough to detect a flush to zero."""
    torch.testing.assert_close(
        actual, expected, rtol=1e-5, atol=4 * SMALLEST_SUBNORMAL, equal_nan=True
    )


@for_each_processor
@pytest.mark.parametrize("formula_name", FORMULAS)
def test_formula_preserves_subnormal_operands_and_results(formula_name, processor):
    magnitudes = torch.logspace(-44.8, -12, 200)
    second_operand = torch.cat([magnitudes, -magnitudes, torch.zeros(1)])
    for first_operand in (second_operand.flip(0), torch.full_like(second_operand, 0.75)):
        actual = run_compiled(
            POINTWISE_FUNCTIONS[formula_name], first_operand, second_operand, processor=processor
        )
        assert_same_underflow(
            actual, POINTWISE_FUNCTIONS[formula_name](first_operand, second_operand)
        )


@for_each_processor
@pytest.mark.parametrize(
    "function",
    [
        torch.exp,
        torch.sigmoid,
        lambda x: torch.stack([x, x * 0], 1).softmax(1),
        lambda x: torch.stack([x, x * 0]).softmax(0),
        lambda x: torch.stack([x, x * 0], 1).log_softmax(1).exp(),
        lambda x: aten._log_softmax_backward_data(
            torch.stack([x * 0, x * 0 + 1], 1), torch.stack([x, x * 0], 1), 1, torch.float32
        ),
    ],
    ids=["exp", "sigmoid", "softmax", "column softmax", "log_softmax", "log_softmax backward"],
)
def test_exponential_underflow_matches_torch(function, processor):
    exponents = torch.arange(-120, -60, 1 / 16)
    actual, expected = run_compiled(function, exponents, processor=processor), function(exponents)
    assert_same_underflow(actual, expected)
    assert torch.equal(actual == 0, expected == 0)


@pytest.mark.parametrize("function", [torch.exp, torch.tanh, torch.sigmoid])
def test_transcendental_preserves_relative_precision_over_float_range(function):
    magnitudes = torch.cat(
        [torch.logspace(-30, 3, 4000), torch.tensor([88.7, 88.8, 1e38, math.inf])]
    )
    inputs = torch.cat([magnitudes, -magnitudes])
    expected = function(inputs.double()).float()
    torch.testing.assert_close(run_compiled(function, inputs), expected, rtol=4e-7, atol=2e-38)


@for_each_processor
@deterministic_settings
@given(st.data(), shapes)
def test_pointwise_matches_torch_in_any_layout(processor, data_source, shape):
    left_operand, right_operand = (
        data_source.draw(draw_strided_tensor(shape)),
        data_source.draw(draw_strided_tensor(shape[data_source.draw(st.integers(0, 2)) :])),
    )
    assert_matches_torch(
        lambda left_operand, right_operand: left_operand * right_operand - left_operand,
        left_operand,
        right_operand,
        processor=processor,
    )


@for_each_processor
@deterministic_settings
@given(st.data(), shapes)
def test_copy_writes_only_target_elements(processor, data_source, shape):
    target, source = (
        data_source.draw(draw_strided_tensor(shape, broadcast=False)),
        data_source.draw(draw_strided_tensor(shape)),
    )

    def copy_to_target(target, source):
        target.copy_(source)
        return target.as_strided([get_flat_storage(target).numel()], [1], 0)

    actual = run_compiled(copy_to_target, target, source, processor=processor)
    assert torch.equal(actual, copy_to_target(target, source))


@for_each_processor
@deterministic_settings
@given(st.data(), shapes.filter(len), st.sampled_from([torch.sum, torch.mean]), st.booleans())
def test_reduction_matches_torch_over_any_dimensions(
    processor, data_source, shape, reduction, keepdim
):
    dims = data_source.draw(st.lists(st.integers(-len(shape), -1), unique=True))
    input_tensor = data_source.draw(draw_strided_tensor(shape))
    get_flat_storage(input_tensor).mul_(16).round_().div_(16)  # sums of `input_tensor` are exact
    assert_matches_torch(
        lambda x: reduction(x, dims, keepdim), input_tensor, processor=processor, atol=0
    )


@for_each_processor
@pytest.mark.parametrize("dims", [[], [0], [1], [2], [0, 2]])
def test_reduction_of_independent_values_is_accurate(processor, dims):
    input_tensor = torch.randn(19, 33, 16, generator=torch.Generator().manual_seed(0))
    tolerance = 1e-6 * input_tensor.numel() / input_tensor.sum(dims).numel()
    assert_matches_torch(lambda x: x.sum(dims), input_tensor, processor=processor, atol=tolerance)


@for_each_processor
@deterministic_settings
@given(st.data(), st.integers(1, 3), *[lengths | st.sampled_from([64, 131, 400])] * 3)
def test_matmul_matches_torch_in_any_layout(
    processor, data_source, batch_size, row_count, inner_size, column_count
):
    left_matrix, right_matrix = (
        data_source.draw(draw_strided_tensor([batch_size, *matrix_shape]))
        for matrix_shape in ((row_count, inner_size), (inner_size, column_count))
    )
    addend = data_source.draw(draw_strided_tensor([batch_size, row_count, column_count]))
    accumulator = data_source.draw(
        draw_strided_tensor([batch_size, row_count, column_count], broadcast=False)
    )
    options = {"processor": processor, "atol": 1e-5 * inner_size}
    assert_matches_torch(torch.bmm, left_matrix, right_matrix, **options)
    assert_matches_torch(
        lambda bias, left, right: torch.addmm(bias[0], left[0], right[0]),
        addend,
        left_matrix,
        right_matrix,
        **options,
    )
    assert_matches_torch(torch.Tensor.baddbmm_, accumulator, left_matrix, right_matrix, **options)


@deterministic_settings
@given(st.data(), shapes.filter(len))
def test_concatenation_and_slice_gradients_match_torch(data_source, shape):
    x, y = (
        data_source.draw(draw_strided_tensor(shape)),
        data_source.draw(draw_strided_tensor(shape)),
    )
    dim = data_source.draw(st.integers(-len(shape), len(shape) - 1))
    input_shape = [length + 3 * (axis == dim % len(shape)) for axis, length in enumerate(shape)]
    assert_matches_torch(lambda x, y: torch.cat([x, y, x], dim), x, y)
    assert_matches_torch(lambda x, y: torch.stack([x, y], dim), x, y)
    assert_matches_torch(
        lambda x: aten.slice_backward(x, input_shape, dim, -shape[dim] - 1, -1, 1), x
    )
    assert_matches_torch(lambda x: aten.select_backward(x.select(dim, 0), input_shape, dim, -2), x)


@for_each_processor
@deterministic_settings
@given(st.data(), shapes.filter(len), st.sampled_from(["softmax", "log_softmax", "layer_norm"]))
def test_normalization_and_gradient_match_torch(processor, data_source, shape, operation_name):
    dim = data_source.draw(st.integers(-len(shape), -1))

    def run_forward_backward(x, gradient):
        x = x.detach().requires_grad_()
        is_layer_norm = operation_name == "layer_norm"
        y = (
            functional.layer_norm(x, shape[dim:], eps=0.1)
            if is_layer_norm
            else getattr(x * 9, operation_name)(dim)
        )
        return torch.stack([y.detach(), *torch.autograd.grad(y, x, gradient)])

    x, gradient = (
        data_source.draw(draw_strided_tensor(shape)),
        data_source.draw(draw_strided_tensor(shape)),
    )
    assert_matches_torch(run_forward_backward, x, gradient, processor=processor, atol=3e-4)


@pytest.mark.parametrize(
    ("function", "fallback_count"),
    [
        (lambda x: x.sin() + x.cumsum(0), 2),
        (lambda x: x.abs() ** 0.3, 1),
        (lambda x: x.div(0.3, rounding_mode="floor"), 1),
        (lambda x: x.masked_fill(x[0] > 0, -7.0), 2),  # a comparison and a dtype conversion
        (lambda x: torch.where(x > 0, x, x * 2), 2),
        (lambda x: x.max(1).values.sort().values, 2),
        (lambda x: x.addmm(x.mT, x, beta=0.5), 1),
        (lambda x: x.mT.repeat(11, 1).mean(), 2),
    ],
)
def test_unsupported_operation_falls_back_to_torch(function, fallback_count):
    matrix = torch.randn(40, 40, generator=torch.Generator().manual_seed(0))
    assert_matches_torch(function, matrix.mT, fallback_count=fallback_count, atol=1e-4)


def test_gelu_tanh_approximation_matches_torch():
    def run_forward_backward(x):
        derivative = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")
        return torch.stack([functional.gelu(x, approximate="tanh"), derivative])

    assert_matches_torch(run_forward_backward, torch.linspace(-12, 12, 200), atol=1e-5)


def test_literal_is_reinitialized_for_each_replica():
    constant = torch.tensor([3.0, 4.0])
    assert_matches_torch(
        lambda x: torch.tensor([1.0, 2.0]).add_(x) * constant, torch.tensor([5.0, 6.0])
    )


def test_tape_rejects_write_to_shared_tensor():
    shared_tensor, input_tensor = torch.zeros(2), torch.ones(1, 2)
    with pytest.raises(JitUnsupportedError, match="mutates a tensor"):
        Tape(lambda: input_tensor * shared_tensor.add_(1), [input_tensor])


def test_tape_rejects_value_read_into_python():
    input_tensor = torch.ones(1, 2)
    with pytest.raises(JitUnsupportedError, match="into Python"):
        Tape(lambda: input_tensor * input_tensor.sum().item(), [input_tensor])


def test_recorded_check_is_asserted_for_each_replica():
    input_tensor = torch.ones(1, 2)
    program = Program(
        Tape(lambda: input_tensor * bool((input_tensor > 0).all()), [input_tensor]),
        get_host_processor(),
    )
    BoundProgram(program, [torch.ones(2, 2)]).run_replicas([None] * 2)
    with pytest.raises(RuntimeError, match="nonzero"):
        BoundProgram(program, [torch.tensor([[1.0, 1.0], [1.0, -1.0]])]).run_replicas([None] * 2)


def test_program_reuses_memory_and_eliminates_dead_results():
    input_tensor = torch.ones(1, 1000)

    def run_operation_chain():
        x = input_tensor
        for _ in range(100):
            x.exp()
            x = x * 2
        return x

    program = Program(Tape(run_operation_chain, [input_tensor]), get_host_processor())
    assert program.scratch_bytes < 3 * input_tensor.nbytes
    assert [launch_table.launch_count for launch_table in program.steps] == [
        7
    ]  # 101 operations, 16 per kernel


IN_PLACE_OPERATIONS = [
    lambda out, a, b: out.addcmul_(a, b),
    lambda out, a, b: out.copy_(a * b - a.tanh()),
    lambda out, a, b: out.sub_(a * b[:1]),
    lambda out, a, b: out.mul_(a[:, :1]).add_(b),
    lambda out, a, b: out.copy_((a * b).sum(0)),
    lambda out, a, b: out.copy_(a.sigmoid()),
]


@for_each_processor
@deterministic_settings
@given(st.data(), st.sampled_from([16, 32, 37]))
def test_fusion_is_bit_exact_with_overlapping_operands(processor, data_source, column_count):
    start_indices = st.sampled_from([0, 0, 1, 20, 40, 80])
    operation_calls = data_source.draw(
        st.lists(
            st.tuples(st.sampled_from(IN_PLACE_OPERATIONS), start_indices, start_indices),
            max_size=6,
        )
    )
    input_tensor = torch.randn(2, 120, column_count, generator=torch.Generator().manual_seed(0))

    def run_operation_chain(input_tensor):
        target, source = input_tensor.clone().unbind()
        for operation, write_start, read_start in operation_calls:
            operation(
                target[write_start : write_start + 40],
                source[read_start : read_start + 40],
                source[:40],
            )
            target, source = source, target
        return torch.stack([target, source])

    fused_result = run_compiled(run_operation_chain, input_tensor, processor=processor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusion, "MAX_STAGES", 1)
        assert torch.equal(
            fused_result, run_compiled(run_operation_chain, input_tensor, processor=processor)
        )
    torch.testing.assert_close(
        fused_result, run_operation_chain(input_tensor), rtol=1e-3, atol=1e-3
    )


def test_program_rejects_mismatched_shape():
    input_tensor = torch.ones(1, 4)
    with pytest.raises(ValueError, match="contiguous rows"):
        BoundProgram(
            Program(Tape(lambda: input_tensor * 2, [input_tensor]), get_host_processor()),
            [torch.ones(3, 2)],
        )
