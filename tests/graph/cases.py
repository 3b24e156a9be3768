"""For each operation, a function that builds a random node of it in a `real_ggml.Program`."""

from functools import partial

import numpy as np
from graph.real_ggml import call, has, number_of

CASES = {}
UNARY = """ABS SGN NEG STEP TANH ELU RELU SIGMOID GELU GELU_ERF GELU_QUICK SILU HARDSWISH HARDSIGMOID EXP EXPM1
SOFTPLUS FLOOR CEIL ROUND TRUNC SQR SIN COS SUM SUM_ROWS MEAN CUMSUM DUP"""
# Each is in only one of the two versions, or in CrispASR's alone.
NEEDS = {
    name: name.lower()
    for name in ("ADD1", "DIAG_MASK_INF", "DIAG_MASK_ZERO", "SWIGLU_CLAMP", "COL2IM_1D", "NORM_AFFINE")
}


def case(*names):
    def keep(build):
        CASES.update({name: lambda g, name=name: build(g, getattr(g, name.lower())) for name in names})

    return keep


def available():
    return [name for name in CASES if name not in NEEDS or has(NEEDS[name])]


def shape_of(handle):
    return tuple(handle.contents.ne)[::-1]


def block(g, scale=3.0):
    return g.normal(*g.sizes(3, 3), g.size(40), scale=scale)


def turned(g, *shape, type="f32"):
    """Half the time a view, whose two middle axes are swapped."""
    if g.pick(False, True):
        return g.normal(*shape, type=type)
    return g.permute(g.normal(shape[0], shape[2], shape[1], shape[3], type=type), 0, 2, 1, 3)


def indices(g, below, *shape):
    return g.holding(g.rng.integers(0, below, shape), "i32")


def mask_for(g, batches, heads, rows, keys, type, blind_rows=False):
    shape = (
        g.pick(1, batches),
        g.pick(*(n for n in range(1, heads + 1) if heads % n == 0)),
        rows + g.size(3, 0),
        keys,
    )
    mask = np.where(g.rng.random(shape) < 0.3, -np.inf, g.rng.normal(size=shape))
    mask[..., 0] = 0
    if blind_rows:
        mask[..., 0, :] = -np.inf
    return g.holding(mask, type)


@case(*UNARY.split())
def _(g, op):
    values = g.rng.normal(0, g.pick(1, 4, 12), (*g.sizes(3, 3), g.size(40)))
    return op(g.holding(np.where(g.rng.random(values.shape) < 0.2, np.round(values * 2) / 2, values)))


@case("SQRT", "LOG")
def _(g, op):
    return op(g.holding(g.rng.lognormal(0, 3, g.sizes(4))))


@case("XIELU")
def _(g, op):
    return op(block(g), 0.8, 1.3, 0.5, g.pick(-1e-6, -0.5))


@case("LEAKY_RELU")
def _(g, op):
    return op(block(g), g.pick(0.01, 0.2), False)


@case("CLAMP")
def _(g, op):
    return op(block(g), g.pick(-1.5, -np.inf), g.pick(2.0, np.inf))


@case("SCALE")
def _(g, op):
    return g.scale_bias(block(g), g.rng.normal(), g.pick(0.0, 0.7))


@case("FILL")
def _(g, op):
    return op(block(g), g.pick(0.0, -2.5))


@case("ARANGE")
def _(g, op):
    return op(g.pick(0.0, -3.5), g.rng.uniform(1, 40), g.pick(1.0, 0.3))


@case("ADD", "SUB", "MUL", "DIV")
def _(g, op):
    small = g.sizes(4, 3)
    return op(turned(g, *(each * g.size(3) for each in small)), turned(g, *small))


@case("ADD1")
def _(g, op):
    return op(block(g), g.normal(1))


@case("ADD_ID")
def _(g, op):
    tokens, slots, experts, width = g.sizes(4)
    return op(g.normal(tokens, slots, width), g.normal(experts, width), indices(g, experts, tokens, slots))


def gate(g, name):
    shape, form = (*g.sizes(3), 2 * g.size(20)), g.pick("", "_swapped", "_split")
    return getattr(g, name.lower() + form)(
        *(g.normal(*shape, scale=3) for _ in range(1 + (form == "_split")))
    )


CASES |= {name: partial(gate, name=name) for name in ("REGLU", "GEGLU", "SWIGLU", "GEGLU_ERF", "GEGLU_QUICK")}


@case("SWIGLU_OAI")
def _(g, op):
    x = block(g)
    return op(x, g.normal(*shape_of(x), scale=3), 1.702, 2.5)


@case("SWIGLU_CLAMP")
def _(g, op):
    x = block(g)
    return op(x, g.normal(*shape_of(x), scale=3), 2.5)


@case("NORM", "RMS_NORM", "L2_NORM")
def _(g, op):
    return op(turned(g, *g.sizes(3), g.size(70, 3)), g.pick(1e-12, 1e-5, 0.3, 6.0))


@case("NORM_AFFINE")
def _(g, op):
    width = g.size(70, 3)
    return op(g.normal(*g.sizes(3), width), g.normal(width), g.normal(width), g.pick(1e-12, 1e-5, 0.3, 6.0))


@case("GROUP_NORM")
def _(g, op):
    groups, channels = g.pick((1, 3), (2, 6), (3, 8), (4, 4))
    return op(g.normal(g.size(2), channels, g.size(), g.size(9, 3)), groups, g.pick(1e-5, 0.3))


@case("COUNT_EQUAL")
def _(g, op):
    shape = g.sizes(2, 9)
    return op(indices(g, 3, *shape), indices(g, 3, *shape))


@case("ARGMAX")
def _(g, op):
    return op(g.holding(g.rng.integers(0, g.pick(3, 999), g.sizes(2, 30))))


@case("ARGSORT")
def _(g, op):
    return op(block(g), g.pick(0, 1))


@case("TOP_K")
def _(g, op):
    return op(g.normal(*g.sizes(3), 20), g.size(20))


@case("CONT")
def _(g, op):
    x = g.permute(block(g), *g.rng.permutation(4))
    return op(x) if g.pick(False, True) else g.cont_2d(x, np.prod(shape_of(x)), 1)


@case("CPY")
def _(g, op):
    shape = g.sizes(4)
    if g.pick(False, True):
        return op(turned(g, *shape, type=g.pick("f32", "f16", "bf16")), g.normal(*shape[::-1]))
    if g.pick(False, True):
        return g.cast(indices(g, 1000, *shape), number_of("f32"))
    return g.cast(g.normal(*shape, scale=5), number_of("i32"))


@case("REPEAT")
def _(g, op):
    small = g.sizes(4, 3)
    return g.repeat_4d(g.normal(*small), *(each * g.size(3) for each in small[::-1]))


@case("CONCAT")
def _(g, op):
    shape, dim = g.sizes(4), g.size(3, 0)
    other = [g.size() if axis == 3 - dim else size for axis, size in enumerate(shape)]
    if g.pick(False, False, True):
        return op(indices(g, 99, *shape), indices(g, 99, *other), dim)
    return op(turned(g, *shape), turned(g, *other), dim)


@case("PAD")
def _(g, op):
    x, form = g.normal(*(g.size(5, 2) for _ in range(4))), g.pick("pad", "pad_ext", "pad_ext_circular")
    return getattr(g, form)(x, *g.rng.integers(0, 3, 4 if form == "pad" else 8))


@case("PAD_REFLECT_1D")
def _(g, op):
    return op(g.normal(*g.sizes(3), 7), g.size(6, 0), g.size(6, 0))


@case("ROLL")
def _(g, op):
    shape = g.sizes(4)
    return op(g.normal(*shape), *(g.size(each - 1, 1 - each) for each in shape[::-1]))


@case("GET_ROWS")
def _(g, op):
    *planes, rows = g.sizes(3)
    table = g.normal(*planes, rows, 32, type=g.pick("f32", "f16", "bf16", "q8_0", "q4_0", "i32"), scale=9)
    return op(table, indices(g, rows, *planes, g.size(9)))


@case("SET", "ACC")
def _(g, op):
    whole, part = g.normal(3, 4, 5, 6), g.normal(*g.sizes(4, 2))
    _, *strides = whole.contents.nb
    return op(whole, part, strides[0] * g.size(2), *strides[1:], 4 * g.size(3, 0) + g.pick(0, strides[1]))


@case("DIAG")
def _(g, op):
    return op(g.normal(*g.sizes(2), 1, g.size()))


@case("TRI")
def _(g, op):
    return op(g.normal(*g.sizes(2), *[g.size(6)] * 2), g.size(3, 0))


@case("DIAG_MASK_INF", "DIAG_MASK_ZERO")
def _(g, op):
    return op(g.normal(*g.sizes(3), g.size(9)), g.size(3, 0))


@case("MUL_MAT")
def _(g, op):
    outer, inner, outputs, rows, width = *g.sizes(2, 2), *g.sizes(3, 20)
    x = turned(g, outer * g.size(2), inner * g.size(3), rows, width)
    result = op(turned(g, outer, inner, outputs, width), x)
    call("prec_set_acc" if has("prec_set_acc") else "mul_mat_set_prec", result, g.pick(0, 10))
    return result


@case("OUT_PROD")
def _(g, op):
    outer, inner, width = g.size(2), g.size(2), g.size(20)
    return op(
        g.normal(outer, inner, width, g.size()),
        g.normal(outer * g.size(2), inner * g.size(2), width, g.size()),
    )


@case("MUL_MAT_ID")
def _(g, op):
    tokens, slots, width = g.size(9), g.size(4), g.size(20)
    ids = g.holding(np.array([g.rng.permutation(5)[:slots] for _ in range(tokens)]), "i32")
    return op(g.normal(5, g.size(9), width), g.normal(tokens, g.pick(1, slots), width), ids)


@case("SOFT_MAX")
def _(g, op):
    shape = (g.size(2), g.size(7), g.size(), g.size(40))
    mask = g.pick(None, mask_for(g, *shape, g.pick("f32", "f16")), mask_for(g, *shape, "f32"))
    result = g.soft_max_ext(
        g.normal(*shape, scale=3), mask, g.pick(1.0, 0.3), g.pick(0.0, 8.0) if mask else 0.0
    )
    call("soft_max_add_sinks", result, g.pick(None, g.normal(shape[1], scale=3)))
    return result


@case("FLASH_ATTN_EXT")
def _(g, op):
    batches, shared, queries, keys, width = g.size(2), g.size(3), g.pick(1, 5, 70), g.size(90), g.pick(16, 64)
    heads, of_cells = shared * g.size(3), has("flash_attn_ext_rows") and g.pick(False, False, True)
    mask = mask_for(g, batches, heads, queries, keys, "f16", blind_rows=g.pick(False, True))
    mask = mask if of_cells else g.pick(None, mask, mask)
    q = turned(g, batches, heads, queries, width)
    k, v = (turned(g, 1 if of_cells else batches, shared, keys, each) for each in (width, g.pick(16, 64)))
    # With a soft cap and no mask, the pinned ggml attends to the padding of its tiles. 1.0 has mended that.
    may_cap = bool(mask) or queries < 64 or has("flash_attn_ext_rows")
    settings = g.pick(0.125, 0.4), g.pick(0.0, 8.0) * bool(mask), g.pick(0.0, 2.0) * may_cap
    if of_cells:
        result = g.flash_attn_ext_rows(q, k, v, mask, indices(g, keys, batches, keys), *settings)
    else:
        result = op(q, k, v, mask, *settings)
    call("flash_attn_ext_add_sinks", result, g.pick(None, g.normal(heads, scale=3)))
    call("prec_set_acc" if has("prec_set_acc") else "flash_attn_ext_set_prec", result, g.pick(0, 10))
    return result


@case("ROPE")
def _(g, op):
    mode, width, tokens = g.pick(0, 2, 8, 24, 40), g.pick(32, 48), g.size()
    dims = width // 2 if mode == 24 else g.pick(width, 16)
    x, factors = turned(g, g.size(2), tokens, g.size(3), width), g.holding(g.rng.uniform(1, 4, width // 2))
    sources = x, indices(g, 24, tokens * (4 if mode & 8 else 1)), g.pick(None, factors)
    yarn = g.pick(1.0, 0.25), g.pick(0.0, 1.0, 0.6), g.pick(1.0, 1.2), g.pick(32.0, 8.0), g.pick(1.0, 2.0)
    settings = mode, g.pick(256, 4096), g.pick(100.0, 1e4), *yarn
    if mode & 8:
        sections = np.array([*g.sizes(2, 4), *g.pick((0, 0), (2, 0), (3, 2))], np.int32)
        result = g.rope_multi(*sources, dims, sections, *settings)
    else:
        result = g.rope_ext(*sources, dims, *settings)
    if has("rope_set_offset"):
        call("rope_set_truncate", result, g.pick(False, True))
        if dims < width and mode != 24:
            call("rope_set_offset", result, g.pick(0, 6))
    return result


@case("TIMESTEP_EMBEDDING")
def _(g, op):
    return op(g.normal(g.size(), scale=5), g.size(20, 2), g.pick(100, 10000))


def geometry(g):
    """Strides, paddings and dilations."""
    return *g.sizes(2, 3), g.size(2, 0), g.size(2, 0), *g.sizes(2, 2)


@case("IM2COL")
def _(g, op):
    channels, (s0, s1, p0, p1, d0, d1) = g.size(), geometry(g)
    if g.pick(False, True):
        kernel, x = g.normal(2, channels, g.size(4)), g.normal(g.size(3), channels, g.size(20, 7))
        return op(kernel, x, s0, 0, p0, 0, d0, 0, False, number_of("f32"))
    kernel, x = (
        g.normal(2, channels, *g.sizes(2, 3)),
        g.normal(g.size(3), channels, g.size(9, 5), g.size(9, 5)),
    )
    return op(kernel, x, s0, s1, p0, p1, d0, d1, True, number_of("f32"))


@case("CONV_2D")
def _(g, op):
    x = g.normal(g.size(2), channels := g.size(), g.size(9, 5), g.size(9, 5))
    return g.conv_2d_direct(g.normal(g.size(), channels, *g.sizes(2, 3)), x, *geometry(g))


@case("CONV_2D_DW")
def _(g, op):
    images, channels, height, width, taps = (
        g.size(2),
        g.size(20, 2),
        g.size(9, 5),
        g.size(9, 5),
        g.sizes(2, 3),
    )
    if g.pick(False, True):
        kernel, x = g.normal(channels, 1, *taps), g.normal(images, channels, height, width)
    else:  # the channels lie innermost
        kernel = g.permute(g.normal(*taps, channels, 1), 2, 3, 0, 1)
        x = g.permute(g.normal(images, height, width, channels), 2, 0, 1, 3)
    return g.conv_2d_dw_direct(kernel, x, *geometry(g))


@case("SSM_CONV")
def _(g, op):
    channels, taps = g.size(9), g.size(4)
    return op(g.normal(g.size(3), channels, taps + g.size(9, 0)), g.normal(channels, taps))


@case("COL2IM_1D")
def _(g, op):
    channels = g.size()
    return op(g.normal(g.size(9, 3), channels * g.size(6, 3)), g.size(4), channels, g.size(2, 0))


@case("CONV_TRANSPOSE_1D")
def _(g, op):
    inputs = g.size()
    return op(g.normal(inputs, *g.sizes(2)), g.normal(inputs, g.size(9)), g.size(4), 0, 1)


@case("CONV_TRANSPOSE_2D")
def _(g, op):
    inputs = g.size()
    return g.conv_transpose_2d_p0(g.normal(inputs, *g.sizes(3)), g.normal(inputs, *g.sizes(2)), g.size(3))


@case("POOL_1D")
def _(g, op):
    size = g.size(4)
    return op(g.normal(*g.sizes(3), g.size(20, 4)), g.pick(0, 1), size, g.size(3), g.size(size // 2, 0))


@case("POOL_2D")
def _(g, op):
    x, size = g.normal(*g.sizes(2), g.size(9, 4), g.size(9, 4)), g.sizes(2, 4)
    return op(x, g.pick(0, 1), *size, *g.sizes(2, 3), *(float(g.size(each // 2, 0)) for each in size))


@case("UPSCALE")
def _(g, op):
    mode = g.pick(0, 1, 2, 0 | 256, 1 | 256, 2 | 256, 1 | 512)
    return g.interpolate(g.normal(*g.sizes(2, 2), *g.sizes(2, 9)), *g.sizes(2, 14), *g.sizes(2, 3), mode)
