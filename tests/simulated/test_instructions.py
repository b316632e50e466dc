"""Single instructions, against PyTorch and against values worked out from the PTX manual."""

import math
import struct

import pytest
import torch
from snippets import results, run

NAN, INF = math.nan, math.inf
LANES = torch.arange(32)


def word(x):
    return struct.unpack("I", struct.pack("f", x))[0] if isinstance(x, float) else x % 2**32


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        ("mov.b64 x, {a, b}; fma.rn.f32x2 x, x, x, x; mov.b64 {_, d}, x;", (2.0, 3.0), 12.0),
        ("max.f32 d, a, b, c;", (1.0, NAN, 3.0), 3.0),
        ("mul.hi.s32 d, a, b;", (-(2**31), 6), -3),
        ("mul.hi.u32 d, a, b;", (-1, 6), 5),
        ("mad.wide.s32 x, a, b, 1; mov.b64 {_, d}, x;", (-(2**30), 16), -4),
        ("mov.b64 x, {a, b}; mul.hi.u64 y, x, x; cvt.u32.u64 d, y;", (0, 3), 9),
        ("cvt.u16.u32 h, a; add.s16 h, h, 2; mul.wide.u16 d, h, 3;", (65535,), 3),
        ("cvt.u16.u32 h, a; shr.s16 h, h, 4; cvt.s32.s16 d, h;", (0x8000,), -2048),
        ("div.s32 d, a, b;", (-7, 2), -3),
        ("rem.s32 d, a, b;", (-7, 2), -1),
        ("shl.b32 d, -1, a;", (32,), 0),
        ("shr.s32 d, a, b;", (-5, 40), -1),
        ("shr.u32 d, a, b;", (-5, 40), 0),
        ("min.relu.s32 d, a, b;", (-4, 9), 0),
        ("max.u32 d, a, b;", (-4, 9), -4),
        ("max.u16x2 d, a, b;", (0x8000_0001, 0x7000_F000), 0x8000_F000),
        ("min.u16x2 d, a, b;", (0x8000_0001, 0x7000_F000), 0x7000_0001),
        ("abs.s32 d, a;", (-4,), 4),
        ("shf.l.wrap.b32 d, a, b, c;", (0xAB000000, 0x12, 40), 0x12AB),
        ("shf.r.clamp.b32 d, a, b, c;", (1, 2, 40), 2),
        ("bfe.s32 d, a, 4, 4;", (0xA5,), -6),
        ("bfe.u32 d, a, 28, 8;", (-1,), 15),
        ("bfi.b32 d, a, b, 4, 8;", (0x1AB, 0xFFFF), 0xFABF),
        ("prmt.b32 d, a, b, 0x7F04U;", (0x03020100, 0x87060504), 0x87FF0004),
        ("lop3.b32 d, a, b, c, 0x6A;", (0xF0, 0xCC, 0xAA), 0x6A),
        ("clz.b32 d, a;", (0,), 32),
        ("brev.b32 d, a;", (6,), 0x60000000),
        ("popc.b32 d, a;", (-2,), 31),
        ("bfind.u32 d, a;", (0,), -1),
        ("bfind.shiftamt.u32 d, a;", (5,), 29),
        ("setp.lo.u32 p, a, b; selp.b32 d, 1, 2, p;", (-1, 0), 2),
        ("setp.lt.and.s32 p|q, a, b, first; selp.b32 d, 1, 2, q;", (1, 0), 1),
        ("mov.pred p, -1; not.pred p, p; @!p mov.b32 d, 7;", (), 7),
        ("setp.ne.f32 p, a, b; selp.b32 d, 1, 2, p;", (NAN, 0.0), 2),
        ("setp.geu.f32 p, a, b; selp.b32 d, 1, 2, p;", (NAN, 0.0), 1),
        ("set.gt.f32.f32 d, a, b;", (2.0, 1.0), 1.0),
        ("add.f32 d, a, b;", (INF, -INF), 0x7FFFFFFF),
        ("mul.f32 d, a, 0f3F800000;", (0xFFC00001,), 0x7FFFFFFF),
        ("add.rm.f32 d, a, b;", (1.0, -1e-20), 1 - 2.0**-24),
        ("fma.rn.f32 d, a, a, b;", (1 + 2.0**-12, -1.0), 2.0**-11 + 2.0**-24),
        ("fma.rn.sat.f32 d, a, 2.0, b;", (3.0, 1.0), 1.0),
        ("max.f32 d, a, b;", (NAN, -3.0), -3.0),
        ("max.NaN.f32 d, a, b;", (1.0, NAN), 0x7FFFFFFF),
        ("max.f32 d, a, b;", (-0.0, 0.0), 0.0),
        ("min.f32 d, a, b;", (0.0, -0.0), -0.0),
        ("ex2.approx.f32 d, a;", (-130.0,), 2.0**-130),
        ("ex2.approx.ftz.f32 d, a;", (-130.0,), 0.0),
        ("rcp.approx.ftz.f32 d, a;", (2.0**-127,), INF),
        ("tanh.approx.f32 d, a;", (-INF,), -1.0),
        ("copysign.f32 d, a, b;", (-1.0, 3.0), -3.0),
        ("cvt.f64.f32 x, a; add.f64 x, x, 0d3FF0000000000000; cvt.rp.f32.f64 d, x;", (1e-9,), 1 + 2.0**-23),
        ("cvt.rni.s32.f32 d, a;", (2.5,), 2),
        ("cvt.rzi.s32.f32 d, a;", (1e20,), 2**31 - 1),
        ("cvt.rzi.u32.f32 d, a;", (NAN,), 0),
        ("cvt.rmi.f32.f32 d, a;", (-0.5,), -1.0),
        ("cvt.rz.f32.u32 d, a;", (-1,), 2.0**32 - 256),
        ("cvt.s32.s8 d, a;", (0x1FF,), -1),
        ("mov.b64 x, {a, b}; cvt.sat.s32.s64 d, x;", (0, -2), -(2**31)),
        ("cvt.rn.f16x2.f32 d, a, b;", (1.0, NAN), 0x3C007FFF),
        ("cvt.rn.satfinite.e4m3x2.f32 h, a, b; cvt.u32.u16 d, h;", (1e9, -1.0), 0x7EB8),
        ("fma.rn.bf16x2 d, a, b, c;", (0x3F804000, 0x40004000, 0x3F803F80), 0x404040A0),
        ("{ .reg .b32 a; mov.b32 a, 1; bra L; trap; L: } { bra L; L: add.s32 d, a, a; }", (4,), 8),
        ("st.shared.b8 [base], a; cvta.shared.u64 x, dynamic; ld.s8 d, [x];", (255,), -1),
        (".local .b32 t[2]; mov.b64 x, t; st.local.b32 [x+4], a; ld.local.b32 d, [t+4];", (5,), 5),
        ("ld.shared.b32 a, [own]; testp.notanumber.f32 p, a; selp.b32 d, 1, 0, p;", (), 1),
        ("{ .reg .b32 fresh; testp.notanumber.f32 p, fresh; selp.b32 d, 1, 0, p; }", (), 1),
        ("red.global.add.v2.f32 [row], {b, a}; ld.global.b32 d, [row+4];", (1.0, 2.0), 3.0),
        ("atom.global.cas.b32 b, [row], a, 9; atom.global.min.s32 d, [row], 12;", (4,), 9),
    ],
)
def test_values(body, inputs, expected):
    assert {word(x) for x in results(body, *map(word, inputs)).tolist()} == {word(expected)}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("shfl.sync.bfly.b32 d, lane, 5, 31, -1;", LANES ^ 5),
        ("shfl.sync.idx.b32 d, lane, 2, 0x1C1F, -1;", LANES // 4 * 4 + 2),
        ("shfl.sync.up.b32 d, lane, 3, 0, -1;", LANES.where(LANES < 3, LANES - 3)),
        ("shfl.sync.down.b32 a|p, lane, 3, 31, -1; selp.b32 d, a, -1, p;", (LANES + 3).where(LANES < 29, -1)),
        ("setp.lt.u32 p, lane, 29; vote.sync.ballot.b32 d, !p, -1; shr.u32 d, d, 28;", 14),
        ("setp.eq.u32 p, lane, 7; vote.sync.any.pred q, p, -1; selp.b32 d, 1, 2, q;", 1),
        ("setp.ne.u32 p, lane, 7; barrier.red.and.pred q, 2, 32, p; selp.b32 d, 1, 2, q;", 2),
        ("sub.s32 a, lane, 9; redux.sync.min.s32 d, a, -1;", -9),
        ("shr.u32 a, lane, 1; match.any.sync.b32 d, a, -1;", 3 << LANES // 2 * 2),
        ("mov.u32 a, %lanemask_lt; popc.b32 d, a;", LANES),
        ("setp.lt.u32 p, lane, 5; barrier.red.popc.u32 d, 0, p;", 5),
        ("st.shared.b32 [base], 0; atom.shared.add.s32 d, [base], 2;", 2 * LANES),
        # One side of the branch lies after the place where both meet.
        (
            "setp.lt.u32 p, lane, 4; @p bra FAR; BACK: redux.sync.add.s32 d, a, -1; bra END;"
            " FAR: mov.b32 a, 3; bra BACK; END:",
            12,
        ),
    ],
)
def test_lanes_together(body, expected):
    assert (results(body) == torch.as_tensor(expected).int()).all()


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("cvt.rn.f16x2.f32 d, b, a;", torch.float16),
        ("cvt.rn.bf16x2.f32 d, b, a;", torch.bfloat16),
        ("cvt.rn.f16.f32 h, a; cvt.u32.u16 d, h;", torch.float16),
        ("cvt.rn.bf16.f32 h, a; cvt.u32.u16 d, h;", torch.bfloat16),
        ("cvt.rn.satfinite.e4m3x2.f32 h, b, a; cvt.u32.u16 d, h;", torch.float8_e4m3fn),
    ],
)
def test_rounding(body, dtype):
    # Short fractions make many ties.
    x = torch.randint(-8192, 8192, (1024,)) * 2.0 ** torch.randint(-40, 8, (1024,))
    expected = (x.clamp(-448, 448) if dtype.itemsize == 1 else x).to(dtype)
    found = results(body, x, threads=1024).contiguous().view(dtype).view(1024, -1)[:, 0]
    assert torch.equal(found.float(), expected.float())


def test_widening():
    codes = torch.arange(256, dtype=torch.uint8)
    body = "cvt.u16.u32 h, a; cvt.rn.f16x2.e4m3x2 b, h; mov.b32 {g, h}, b; cvt.f32.f16 d, g;"
    found = results(body, codes, threads=256).view(torch.float32)
    torch.testing.assert_close(found, codes.view(torch.float8_e4m3fn).float(), rtol=0, atol=0, equal_nan=True)
    halves = torch.arange(0, 2**16, 64).add(torch.arange(1024) % 3).short()
    found = results("cvt.u16.u32 h, a; cvt.f32.f16 d, h;", halves, threads=1024).view(torch.float32)
    torch.testing.assert_close(found, halves.view(torch.float16).float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["ex2", "lg2", "rsqrt", "tanh", "sqrt", "sin"])
def test_functions(name):
    x = torch.logspace(-4, 1.5, 1024)
    expected = getattr(torch, {"ex2": "exp2", "lg2": "log2"}.get(name, name))(x)
    found = results(f"{name}.approx.f32 d, a;", x, threads=1024).view(torch.float32)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_movmatrix_transposes():
    matrix = torch.arange(64, dtype=torch.int16).view(8, 8)
    found = results("movmatrix.sync.aligned.m8n8.trans.b16 d, a;", matrix.view(torch.int32).flatten())
    assert torch.equal(found.contiguous().view(torch.int16).view(8, 8), matrix.T)


def test_products_are_cut_toward_zero():
    body = "mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {d, a, b, c}, {a, a}, {b}, {c, c, c, c};"
    assert (results(body, 0x3F80, 0xB000, 1.0).view(torch.float32) == 1 - 2.0**-24).all()


@pytest.mark.parametrize(
    ("limit", "expected"), [("", 7), (", 8", 0), (", 12", 7), (", first", 0), (", !first", 7)]
)
def test_cp_async_fills_with_zeros(limit, expected):
    body = f"cp.async.cg.shared.global [own], [row], 16{limit}; cp.async.wait_all; ld.shared.b32 d, [own+8];"
    assert (results(body, 1, 2, 7) == expected).all()


@pytest.mark.parametrize(
    ("body", "wavefronts", "conflicts"),
    [
        ("ld.shared.b32 d, [base];", 1, 0),
        ("ld.shared.b32 d, [own];", 4, 3),
        ("ld.shared.v4.b32 {a, b, c, d}, [own];", 4, 0),
        ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {c, d}, [own];", 2, 0),
        ("mad.lo.u32 a, lane, 64, base; ldmatrix.sync.aligned.m8n8.x1.shared.b16 {d}, [a];", 4, 3),
    ],
)
def test_wavefronts(body, wavefronts, conflicts):
    _, launch = run(body)
    assert (launch.wavefronts, launch.conflicts.total()) == (wavefronts, conflicts)


def test_the_seed_orders_the_warps():
    body = "bar.sync 0; atom.global.add.s32 d, [data], 1;"
    orders = [tuple(results(body, threads=128, seed=seed).tolist()) for seed in (0, 0, 1, 2, 3)]
    assert orders[0] == orders[1] and len(set(orders)) > 1
