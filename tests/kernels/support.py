"""Comparison with eager mode, and random programs to compare."""

import contextlib
import random
from unittest import mock

import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

from jitlab.kernels import backend, internals
from jitlab.kernels.rules import DECOMPOSED, RULES

from .oracle import Oracle

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def agrees(function, *inputs, **options):
    compiled = torch.compile(function, backend="jitlab", fullgraph=True, **options)
    Oracle(function, inputs).check(compiled)
    return compiled


@contextlib.contextmanager
def watching_the_backend():
    """A list that gets the code of every graph that the backend compiles."""
    seen, generate = [], backend.generate

    def watched(*args, **kwargs):
        seen.append(generate(*args, **kwargs))
        return seen[-1]

    with mock.patch.object(backend, "generate", watched):
        yield seen


def assert_generated(compilations, excuses, has_kernel=True):
    """Fail if there is no kernel, or if an op with a rule ran in ATen without one of `excuses`.

    Otherwise a comparison with eager mode could be one of ATen with itself.
    """
    assert compilations, "the backend compiled nothing"
    for compilation in compilations:
        for call in compilation.driver.name_of:
            name = internals.operator_name(call.node.target)
            if name in RULES or name in DECOMPOSED:
                assert any(excuse in call.note for excuse in excuses), f"{name}: {call.note}"
    if has_kernel:
        assert any(compilation.kernels for compilation in compilations), "no kernel was generated"


def aten_graph(function, *inputs, symbolic=False):
    table = internals.decompositions(DECOMPOSED)
    mode = "symbolic" if symbolic else "fake"
    return make_fx(lambda *xs: tree_leaves(function(*xs)), table, mode)(*inputs)


def trained(*shape, **options):
    return torch.randn(shape, requires_grad=True, **options)


_ANY = """
    {x} + {y}; {x} - {y} * 2; {x} * {y}; torch.maximum({x}, {y}); -{x}; {x}.abs()
    {x}.clamp(-1, 2); torch.where({mask}, {x}, {y}); {x}.masked_fill({mask}, 1); {x}.clone()
    {x}.relu(); {x}.transpose({d}, {e}); {x}.flatten(); {x}.reshape({shape}); {x}.unsqueeze({d})
    {x}.flip({d}); {x}.transpose({d}, {e}).contiguous(); {x}.select({d}, -1); {x}[..., 1:]
    {x}[::2]; {x}[..., 1::2]; {x}.narrow({d}, 1, {x}.shape[{d}] - 2); {x}.chunk(2, {d})[1]
    {x}.expand(2, *{x}.shape); {x}.unfold({d}, 2, 1); {x}.diagonal(0, {d}, {e}); {x}.roll(1, {d})
    {x}.tril(); {x}.repeat(2, 1); torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}], {d})
    F.pad({x}, (2, 1), value=1); F.pad({x}, (1, -1, 0, 2)); {x}.index_select({d}, places)
    {x}[..., places - 1]; {x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.sum(); {x}.sum(({d}, {e}))
    {x}.cumsum({d}); {x} - {x}.amax({d}, keepdim=True)
    {x} + torch.arange({x}.shape[-1], device={x}.device); {x} * {x}.shape[0]
"""
_FLOATS = """
    {x}.sigmoid(); {x}.tanh(); F.gelu({x}); F.silu({x}); {x}.tanh().exp(); ({x}.abs() + 1).log()
    {x} / ({y}.abs() + 1); ({x} * {x} + 1).rsqrt(); {x}.tanh().sin(); {x}.softmax({d})
    {x}.log_softmax({d}); {x}.mean({d}, keepdim=True); {x}.var({d}, correction=0); {x}.mean()
    {x} - {x}.mean({d}, keepdim=True); F.layer_norm({x}, {x}.shape[-1:], eps=0.1)
    {x}.logsumexp({d}); {x}.double().cos().to({x}.dtype); {x} @ {x}.mT / 8
"""
_INTEGERS = """
    {x} & {y}; {x} // 3; {x} % 5; ({x} > {y}).to({x}.dtype); {x}.argmax({d}); {x}.min({d}).values
    {x}.to(torch.int8); {x}.bool().any({d}).to({x}.dtype); {x}.to(torch.uint8) + 200
"""
_EXCUSES = [
    "happens to be 1",
    "happens to be empty",
    "indexes a dimension with only one element",
    "may roll more than once round",
    "steps do not tile the dimension",
    "adds only in float32",
]
_SIZES = [1, 2, 3, 4, 6, 8, 9, 16, 17, 33, 40, 70]
_DTYPES = [torch.float32] * 5 + [*FLOATS, torch.int64, torch.int32, torch.int16]


def random_program(seed, dtypes=_DTYPES):
    """A function, its inputs and its source. Steps that eager mode refuses are left out."""
    pick = random.Random(seed)
    torch.manual_seed(seed)
    dtype = pick.choice(dtypes)
    shape = [pick.choice(_SIZES) for _ in range(pick.choice([1, 2, 2, 3, 3, 4]))]
    while torch.Size(shape).numel() > 20_000:
        shape.pop()
    train = dtype.is_floating_point and pick.random() < 0.6
    partial = [size if pick.random() < 0.5 else 1 for size in shape]
    inputs = {
        "a": random_tensor(pick, shape, dtype).requires_grad_(train),
        "b": random_tensor(pick, shape, dtype).requires_grad_(train),
        "c": random_tensor(pick, partial[pick.randrange(2) :], dtype).requires_grad_(train),
        "mask": random_tensor(pick, shape[-1:], torch.bool),
        "places": torch.tensor([1, 0, 1]),
    }
    text = _ANY + (_FLOATS if dtype.is_floating_point else _INTEGERS)
    forms = [form.strip() for form in text.replace("\n", ";").split(";") if form.strip()]
    scope = {"torch": torch, "F": F, **inputs}
    names, lines, length = ["c", "b", "a"], [], pick.randint(3, 12)
    while len(lines) < length:
        x = names[-1] if pick.random() < 0.7 else pick.choice(names)
        rank, numel = max(scope[x].dim(), 1), scope[x].numel()
        factor = pick.choice([n for n in range(1, 41) if numel % n == 0])
        line = pick.choice(forms).format(
            x=x,
            y=pick.choice(names),
            mask="mask",
            d=pick.randrange(rank),
            e=pick.randrange(rank),
            shape=pick.choice([(factor, -1), (-1, factor)]),
        )
        try:
            value = eval(line, scope)
        except (RuntimeError, IndexError, ValueError):
            continue
        if 0 < value.numel() <= 100_000:
            names.append(f"v{len(lines)}")
            scope[names[-1]] = value
            lines.append(f"{names[-1]} = {line}")
    lines.append(f"return {names[-1]}, {pick.choice(names[3:])} + 1")
    source = "\n    ".join([f"def program({', '.join(inputs)}):", *lines])
    namespace = {"torch": torch, "F": F}
    exec(source, namespace)
    layouts = "; ".join(f"{x.dtype} {tuple(x.shape)} {x.stride()}" for x in inputs.values())
    return namespace["program"], list(inputs.values()), f"{source}\n# {layouts}"


def random_tensor(pick, shape, dtype):
    """Contiguous, permuted, or with gaps and an offset."""
    order = list(range(len(shape)))
    if pick.random() < 0.3:
        pick.shuffle(order)
    steps = [pick.choice([1, 1, 1, 1, 2]) for _ in shape]
    skips = [pick.random() < 0.15 for _ in shape]
    values = torch.randn([shape[d] * steps[d] + skips[d] for d in order])
    values = values > 0 if dtype == torch.bool else values * (1 if dtype.is_floating_point else 9)
    values = values.to(dtype).permute([order.index(d) for d in range(len(shape))])
    return values[tuple(slice(int(k), None, s) for k, s in zip(skips, steps, strict=True))].detach()


def check_random_program(seed, dtypes=_DTYPES, **options):
    function, inputs, source = random_program(seed, dtypes)
    torch.compiler.reset()
    try:
        with watching_the_backend() as compilations:
            agrees(function, *inputs, **options)
        in_triton = "triton" in options.get("options", {})
        assert_generated(compilations, _EXCUSES + (["has one only in C"] if in_triton else []))
    except Exception as error:
        error.add_note(source)
        raise
