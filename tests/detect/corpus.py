"""Hard inputs for sparsity detection. CASES[name]() -> (f, x); x is 1-D float64.

REVERSE_ONLY / FORWARD_ONLY: plain JAX supports one mode only.
"""

import diffrax as dfx
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax import lax
from jax.experimental import sparse
from jax.experimental.ode import odeint

CASES = {}
REVERSE_ONLY = {"custom_vjp_clip", "custom_vjp_smoothed", "odeint_vmapped"}
FORWARD_ONLY = {"while_fixed_count", "while_newton"}
N = 24


def case(make):
    CASES[make.__name__] = make
    return make


def rand(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def vec(n=N):
    return jnp.asarray(rand(n, seed=1))


def lap(u):
    p = jnp.concatenate([jnp.zeros(1), u, jnp.zeros(1)])
    return p[2:] - 2 * u + p[:-2]


def tridiag(n=N):
    return np.eye(n, k=1) - 2 * np.eye(n) + 0.5 * np.eye(n, k=-1)


def spd(x):
    a = x.reshape(-1, 2, 2)
    return a @ a.transpose(0, 2, 1) + jnp.diag(jnp.array([1.0, 3.0]))


def triangles(k=4):
    ids = np.arange(k * k).reshape(k, k)
    a, b, c, d = (s.ravel() for s in (ids[:-1, :-1], ids[1:, :-1], ids[:-1, 1:], ids[1:, 1:]))
    xy = np.stack(np.divmod(np.arange(k * k), k), 1) + 0.1 * rand(k * k, 2)
    return np.concatenate([np.stack([a, b, c], 1), np.stack([b, d, c], 1)]), xy


# ---------------------------------------------------------------- stencils


@case
def stencil_slice():  # Bratu residual on interior points
    return lambda x: x[2:] - 2 * x[1:-1] + x[:-2] + jnp.exp(x[1:-1]), vec()


@case
def stencil_roll():  # periodic Burgers: tridiagonal plus two corners
    return lambda x: x * (jnp.roll(x, 1) - jnp.roll(x, -1)), vec(25)


@case
def stencil_concatenate():  # Allen-Cahn with ghost cells
    return lambda x: lap(x) + x - x**3, vec()


@case
def stencil_pad_2d():  # five-point stencil with zero padding
    def f(x):
        u = x.reshape(5, 6)
        p = jnp.pad(u, 1)
        return (p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * jnp.sin(u)).ravel()

    return f, vec(30)


@case
def stencil_pad_modes():  # reflect, edge and wrap boundary conditions
    return lambda x: jnp.concatenate(
        [jnp.diff(jnp.pad(x, 2, mode=m) ** 2) for m in ("reflect", "edge", "wrap")]
    ), vec()


@case
def stencil_diff():  # second difference with prepend/append
    return lambda x: x + 0.1 * jnp.diff(jnp.diff(x) ** 3, prepend=0.0, append=0.0), vec()


@case
def convolve_same():  # asymmetric kernel with a zero tap
    return lambda x: jnp.convolve(jnp.tanh(x), jnp.array([1.0, 0.0, -2.0, 0.5, 0.3]), "same"), vec()


@case
def conv_strided_grouped():  # stride 2, kernel dilation 2, two feature groups
    w = rand(4, 2, 3)
    return lambda x: lax.conv_general_dilated(
        x.reshape(1, 4, 12), w, (2,), "SAME", rhs_dilation=(2,), feature_group_count=2
    ).ravel(), vec(48)


@case
def conv_kernel_from_x():  # the kernel is among the unknowns
    return lambda x: jnp.convolve(x[3:], x[:3], "valid"), vec()


@case
def reduce_window_sum():  # moving average
    return lambda x: lax.reduce_window(x**2, 0.0, lax.add, (3,), (1,), "SAME"), vec()


@case
def upwind_where():  # upwind side depends on the sign of x
    return lambda x: x * jnp.where(x > 0, x - jnp.roll(x, 1), jnp.roll(x, -1) - x), vec()


@case
def upwind_maximum():  # Godunov flux, sampled at x = 0 where every derivative vanishes
    def f(x):
        return jnp.diff(jnp.maximum(jnp.maximum(x[:-1], 0) ** 2, jnp.minimum(x[1:], 0) ** 2))

    return f, jnp.zeros(N)


@case
def weno5():  # fifth-order WENO flux difference
    def f(x):
        a, b, c, d, e = (jnp.roll(x, s) for s in (2, 1, 0, -1, -2))
        q = jnp.stack([2 * a - 7 * b + 11 * c, -b + 5 * c + 2 * d, 2 * c + 5 * d - e]) / 6
        s = 13 / 12 * jnp.stack([a - 2 * b + c, b - 2 * c + d, c - 2 * d + e]) ** 2
        s += jnp.stack([a - 4 * b + 3 * c, b - d, 3 * c - 4 * d + e]) ** 2 / 4
        w = jnp.array([0.1, 0.6, 0.3])[:, None] / (1e-6 + s) ** 2
        flux = (w * q).sum(0) / w.sum(0)
        return flux - jnp.roll(flux, 1)

    return f, vec()


# ---------------------------------------------------------------- indexing, assembly


@case
def at_set_boundary():  # Dirichlet rows overwrite the stencil
    ends = np.array([0, N - 1])
    return lambda x: lap(x**2).at[ends].set(x[ends] - 1), vec()


@case
def at_add_duplicates():  # graph Laplacian; repeated indices accumulate
    i, j = np.random.default_rng(2).integers(0, N, (2, 40))
    return lambda x: jnp.zeros(N).at[i].add(jnp.sin(x[j] - x[i])).at[j].add(x[i] ** 2), vec()


@case
def at_set_duplicates():  # repeated indices: the winner is implementation-defined
    return lambda x: x.at[np.array([1, 5, 1, 7, 5])].set(x[10:15] ** 2), vec()


@case
def at_subtract():  # flux leaves one cell and enters the next
    i = np.arange(N - 1)
    return (
        lambda x: jnp.zeros(N).at[i].subtract(jnp.diff(x) ** 2).at[i + 1].add(jnp.diff(x) ** 2),
        vec(),
    )


@case
def gather_oob_fill():  # out-of-range neighbours read as zero
    return lambda x: x * x.at[np.arange(N) + 3].get(mode="fill", fill_value=0.0), vec()


@case
def scatter_oob_drop():  # out-of-range updates vanish
    return lambda x: x.at[np.arange(N) + 3].add(x**2, mode="drop"), vec()


@case
def scatter_oob_clip():  # out-of-range updates pile up in the last cell
    return lambda x: x.at[np.arange(N) + 3].add(x**2, mode="clip"), vec()


@case
def index_floordiv():  # coarse-to-fine injection with a traced i // 2
    return lambda x: x[jnp.arange(2 * N) // 2] ** 2, vec()


@case
def index_repeat_tril():  # jnp.repeat with counts, tril, diag
    def f(x):
        m = x[:16].reshape(4, 4)
        return jnp.concatenate(
            [jnp.repeat(x[16:], np.arange(8) % 3), jnp.tril(m).ravel(), jnp.diag(m) ** 2]
        )

    return f, vec()


@case
def fem_segment_sum():  # P1 triangles; vmapped jax.grad of element energy, then segment_sum
    tri, xy = triangles()

    def energy(u, p):
        g = jnp.linalg.inv(p[1:] - p[0]) @ (u[1:] - u[0])
        return jnp.sqrt(1 + g @ g)

    return lambda x: jax.ops.segment_sum(
        jax.vmap(jax.grad(energy))(x[tri], xy[tri]).ravel(), tri.ravel(), 16
    ), vec(16)


@case
def fem_energy_hessian():  # Hessian of a spring mesh as the Jacobian of jax.grad
    tri, xy = triangles()

    def energy(x):
        p = (xy + 0.1 * x.reshape(-1, 2))[tri]
        return jnp.sum((jnp.linalg.norm(p - jnp.roll(p, 1, 1), axis=-1) - 1) ** 2)

    return jax.grad(energy), vec(32)


@case
def where_const_mask():  # NumPy mask picks the boundary rows
    edge = np.isin(np.arange(N), [0, 7, N - 1])
    return lambda x: jnp.where(edge, x - 1, lap(x**2)), vec()


@case
def where_const_then_dynamic():  # boundary mask, then upwinding on an array of the same shape
    edge = np.isin(np.arange(N), [0, N - 1])

    def f(x):
        u = jnp.where(edge, 0.5 * x, x)
        return u * jnp.where(u > 0, u - jnp.roll(u, 1), jnp.roll(u, -1) - u)

    return f, vec()


@case
def gather_data_dependent():  # each row picks its own largest entry
    def f(x):
        m = x.reshape(8, 3)
        return jnp.take_along_axis(m**2, jnp.argmax(m, 1)[:, None], 1).ravel()

    return f, vec()


@case
def interp_const_coords():  # regrid x from fixed nodes to fixed targets
    return lambda x: jnp.interp(np.linspace(0.01, 0.99, 17), np.linspace(0, 1, N), x**2), vec()


@case
def interp_table_lookup():  # x is the query into a constant table: diagonal
    t = np.linspace(-9, 9, 30)
    return lambda x: jnp.interp(x, t, np.sin(t)), vec()


# ---------------------------------------------------------------- linear algebra


@case
def matmul_const_tridiag():  # dense constant with structural zeros
    a = tridiag()
    return lambda x: a @ jnp.tanh(x), vec()


@case
def matmul_built_inside():  # the same matrix built in the trace by eye/diag/kron
    def f(x):
        d = jnp.diag(jnp.ones(4), 1) - 2 * jnp.eye(5) + jnp.diag(jnp.ones(4), -1)
        return (jnp.kron(d, jnp.eye(5)) + jnp.kron(jnp.eye(5), d)) @ x**2

    return f, vec(25)


@case
def matmul_state_matrix():  # A(x) @ x where A(x) is assembled dense but is bidiagonal
    return lambda x: (jnp.diag(1 + x**2) + jnp.diag(x[1:], 1)) @ x, vec()


@case
def bcoo_matvec():  # constant BCOO matrix times x
    a = sparse.BCOO.fromdense(tridiag())
    return lambda x: a @ x**2, vec()


@case
def einsum_batched():  # per-cell quadratic reaction terms
    w = rand(8, 3, 3, 3)
    return lambda x: jnp.einsum(
        "bijk,bj,bk->bi", w, x.reshape(8, 3), x.reshape(8, 3)
    ).ravel(), vec()


@case
def vmap_solve():  # 2x2 solves
    return lambda x: jax.vmap(jnp.linalg.solve)(spd(x), x.reshape(-1, 4)[:, :2]).ravel(), vec()


@case
def vmap_cholesky():  # 2x2 Cholesky factors
    return lambda x: jax.vmap(jnp.linalg.cholesky)(spd(x)).ravel(), vec()


@case
def vmap_det3():  # 3x3 determinants (closed form in JAX)
    return lambda x: jax.vmap(jnp.linalg.det)(x.reshape(-1, 3, 3)), vec(36)


@case
def vmap_det4():  # 4x4 determinants (LU in JAX)
    return lambda x: jax.vmap(jnp.linalg.det)(x.reshape(-1, 4, 4) + 4 * jnp.eye(4)), vec(48)


@case
def fft_one_axis():  # spectral derivative along rows only
    return (
        lambda x: (
            jnp.fft.irfft(
                1j * np.arange(4) * jnp.fft.rfft(x.reshape(4, 6) ** 2, axis=1), 6, axis=1
            ).ravel()
            + x
        ),
        vec(),
    )


@case
def complex_intermediate():  # nonlinear Schroedinger right-hand side packed as reals
    def f(x):
        z = x[:12] + 1j * x[12:]
        r = 1j * (jnp.roll(z, 1) - 2 * z + jnp.roll(z, -1) + jnp.abs(z) ** 2 * z)
        return jnp.concatenate([r.real, r.imag])

    return f, vec()


# ---------------------------------------------------------------- prefix operations, sorting


@case
def cumsum_axis():  # hydrostatic integral per column, from the top
    return lambda x: lax.cumsum(x.reshape(4, 6) ** 2, axis=1, reverse=True).ravel(), vec()


@case
def associative_scan_axis():  # linear recurrence per row
    def f(x):
        m = x.reshape(4, 6)
        return lax.associative_scan(
            lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (jnp.cos(m), m), axis=1
        )[1].ravel()

    return f, vec()


@case
def sort_axis():  # sort within rows
    return lambda x: jnp.sort(x.reshape(8, 3), axis=1).ravel(), vec()


@case
def softmax_rows():  # softmax and logsumexp within rows
    return lambda x: (
        jax.nn.softmax(x.reshape(6, 4)) + jax.nn.logsumexp(x.reshape(6, 4), 1, keepdims=True)
    ).ravel(), vec()


# ---------------------------------------------------------------- control flow


@case
def scan_time_steps():  # three explicit steps: bandwidth 3
    return lambda x: lax.scan(lambda u, _: (u + 0.1 * lap(jnp.sin(u)), None), x, length=3)[0], vec()


@case
def scan_over_elements():  # assembly loop whose xs are constant node indices
    e = np.stack([np.arange(N - 1), np.arange(1, N)], 1)
    return lambda x: lax.scan(lambda r, i: (r.at[i].add(jnp.prod(x[i])), None), jnp.zeros(N), e)[
        0
    ], vec()


@case
def fori_indexed_stencil():  # Fortran-style loop over i with x[i] and .at[i].set
    return lambda x: lax.fori_loop(
        1, N - 1, lambda i, r: r.at[i].set(x[i - 1] * x[i + 1] - x[i]), jnp.zeros(N)
    ), vec()


@case
def while_newton():  # elementwise Newton iteration to a tolerance
    def f(x):
        step = lambda y: y - (y**3 + y - x) / (3 * y**2 + 1)
        return lax.while_loop(lambda y: jnp.max(abs(y**3 + y - x)) > 1e-12, step, x)

    return f, vec()


@case
def while_fixed_count():  # two smoothing sweeps counted by an integer carry
    return lambda x: lax.while_loop(
        lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] + 0.1 * lap(s[1] ** 2)), (0, x)
    )[1], vec()


@case
def cond_data_dependent():  # the branch depends on x
    return lambda x: lax.cond(
        x[0] > 0, lambda u: u * jnp.roll(u, 1), lambda u: u * jnp.roll(u, -2), x
    ), vec()


@case
def cond_constant():  # a fixed flag switches the dense branch off
    return lambda x: lax.cond(jnp.array(True), lambda u: lap(u**2), lambda u: u * u.sum(), x), vec()


# ---------------------------------------------------------------- custom derivatives, wrappers


@case
def relu_softplus():  # library custom_jvp functions
    return lambda x: jax.nn.relu(x[1:]) * jax.nn.softplus(x[:-1]), vec()


@case
def straight_through_round():  # the primal is piecewise constant, the rule is the identity
    q = jax.custom_jvp(lambda u: jnp.round(u))
    q.defjvp(lambda p, t: (q(*p), t[0]))
    return lambda x: lap(q(x)), vec()


@case
def custom_vjp_clip():  # clipping by norm: a nonlinear rule, so seeds cannot be summed
    g = jax.custom_vjp(lambda u: u)
    g.defvjp(lambda u: (u, None), lambda _, c: (c * 3 / jnp.maximum(3, jnp.linalg.norm(c)),))
    return lambda x: lap(g(x)), vec()


@case
def custom_vjp_smoothed():  # spiking surrogate gradient on a step function
    g = jax.custom_vjp(lambda u: (u > 0).astype(u.dtype))
    g.defvjp(lambda u: (g(u), u), lambda u, c: (c / (1 + u**2),))
    return lambda x: x + lap(g(x)), vec()


@case
def stop_gradient_scale():  # Lax-Friedrichs with a frozen global wave speed
    return lambda x: lax.stop_gradient(jnp.max(abs(x))) * lap(x) + x**2, vec()


@case
def checkpoint_stencil():  # rematerialised step, twice
    step = jax.checkpoint(lambda u: u + 0.1 * lap(jnp.sin(u)))
    return lambda x: step(step(x)), vec()


@case
def nested_jit():  # an index array is computed in one jit and used in another
    nbr = jax.jit(lambda: jnp.minimum(jnp.arange(N) + 1, N - 1))
    pick = jax.jit(lambda u, i: u * u[i])
    return jax.jit(lambda x: pick(x, nbr())), vec()


@case
def floor_sign_astype():  # global terms that pass only through zero-derivative operations
    return (
        lambda x: x * (jnp.floor(x.sum()) + jnp.sign(x[::-1]) + (3 * x.mean()).astype(int) + 0.5),
        vec(),
    )


@case
def special_functions():  # erf, gammaln, igamma, xlogy
    sp = jax.scipy.special
    return (
        lambda x: (
            sp.erf(x)
            + sp.gammaln(1 + x**2)
            + sp.gammainc(2.0, 1 + x**2)
            + sp.xlogy(x, 2 + jnp.roll(x, 1) ** 2)
        ),
        vec(),
    )


@case
def custom_linear_solve_diag():  # implicit solve with a diagonal operator
    return lambda x: lax.custom_linear_solve(
        lambda v: (2 + x**2) * v, lap(x), lambda _, b: b / (2 + x**2), symmetric=True
    ), vec()


@case
def custom_root_bisection():  # bisection has no derivative; the implicit rule supplies one
    def root(a):
        def bisect(g, _):
            def halve(_, s):
                m = (s[0] + s[1]) / 2
                return jnp.where(g(m) > 0, s[0], m), jnp.where(g(m) > 0, m, s[1])

            return lax.fori_loop(0, 50, halve, (jnp.float64(-10), jnp.float64(10)))[0]

        return lax.custom_root(lambda y: y**3 + y - a, 0.0, bisect, lambda g, y: y / g(1.0))

    return lambda x: jax.vmap(root)(lap(x)), vec(12)


@case
def pure_callback_custom_jvp():  # host function with a hand-written derivative
    g = jax.custom_jvp(
        lambda u: jax.pure_callback(
            np.sin, jax.ShapeDtypeStruct(u.shape, u.dtype), u, vmap_method="expand_dims"
        )
    )
    g.defjvp(lambda p, t: (g(*p), jnp.cos(p[0]) * t[0]))
    return lambda x: lap(g(x)), vec()


@case
def debug_callback():  # a logging hook left in the residual
    def f(x):
        jax.debug.callback(lambda _: None, x.sum())
        return lap(x**2)

    return f, vec()


@case
def random_fixed_key():  # multiplicative noise and a dropout mask
    def f(x):
        a, b = jax.random.split(jax.random.key(0))
        return lap(x) * jax.random.normal(a, (N,)) + jnp.where(
            jax.random.bernoulli(b, 0.5, (N,)), x[::-1], 0
        )

    return f, vec()


# ---------------------------------------------------------------- ecosystem


@case
def lineax_vmapped():  # small lineax solves
    return lambda x: jax.vmap(lambda a, b: lx.linear_solve(lx.MatrixLinearOperator(a), b).value)(
        spd(x), x.reshape(-1, 4)[:, :2]
    ).ravel(), vec(16)


@case
def diffrax_step_vmapped():  # multiple shooting with one Tsit5 step per segment
    term, solver = (
        dfx.ODETerm(lambda t, y, _: jnp.stack([y[1], -jnp.sin(y[0])])),
        dfx.Tsit5(scan_kind="bounded"),
    )
    step = lambda y: solver.step(
        term, 0.0, 0.1, y, None, solver.init(term, 0.0, 0.1, y, None), False
    )[0]
    return lambda x: (jax.vmap(step)(x.reshape(-1, 2)[:-1]) - x.reshape(-1, 2)[1:]).ravel(), vec(12)


@case
def diffrax_solve_vmapped():  # a whole diffeqsolve per segment
    term = dfx.ODETerm(lambda t, y, _: jnp.stack([y[1], -jnp.sin(y[0])]))
    flow = lambda y: dfx.diffeqsolve(
        term, dfx.Heun(), 0.0, 0.3, 0.1, y, adjoint=dfx.DirectAdjoint(), max_steps=4
    ).ys[0]
    return lambda x: jax.vmap(flow)(x.reshape(-1, 2)).ravel(), vec(8)


@case
def odeint_vmapped():  # jax.experimental.ode: a custom_vjp around an adaptive loop
    flow = lambda y: odeint(
        lambda y, t: jnp.stack([y[1], -jnp.sin(y[0])]),
        y,
        jnp.array([0.0, 0.3]),
        rtol=1e-11,
        atol=1e-11,
    )[-1]
    return lambda x: jax.vmap(flow)(x.reshape(-1, 2)).ravel(), vec(8)


@case
def eqx_error_if():  # runtime check in the residual
    return lambda x: lap(eqx.error_if(x, jnp.any(x > 1e6), "blew up") ** 2), vec()


@case
def eqx_mlp_vmapped():  # learned pointwise reaction term
    net = eqx.nn.MLP(3, 3, 8, 2, key=jax.random.key(0))
    return lambda x: jax.vmap(net)(x.reshape(8, 3)).ravel(), vec()


# ------------------------------------------------------ non-finite values, degenerate shapes


@case
def sqrt_at_zero():  # one infinite derivative inside a stencil
    return lambda x: lap(jnp.sqrt(abs(x))), vec().at[7].set(0.0)


@case
def norm_at_zero():  # drag force with one particle at rest
    return lambda x: (
        x.reshape(8, 3) * jnp.linalg.norm(x.reshape(8, 3), axis=1, keepdims=True)
    ).ravel(), vec().at[3:6].set(0.0)


@case
def where_nan_branch():  # the untaken branch is NaN: harmless forward, NaN in reverse
    return lambda x: lap(jnp.where(x > 0, jnp.sqrt(x), x)), vec()


@case
def sqrt_then_matmul():  # 0 * inf in a dense product reaches rows that never use the bad entry
    a = tridiag()
    return lambda x: a @ jnp.sqrt(abs(x)), vec().at[7].set(0.0)


@case
def nan_input():  # one input is NaN
    return lambda x: lap(x**2), vec().at[7].set(jnp.nan)


@case
def empty_input():  # n = 0
    return lambda x: jnp.concatenate([x**2, jnp.ones(2)]), jnp.zeros(0)


@case
def empty_output():  # m = 0
    return lambda x: x[2:] - x[:-2], vec(2)


@case
def size_one():  # n = m = 1, with empty intermediates
    return lambda x: lap(x**2) + jnp.diff(x).sum(), vec(1)


@case
def constant_output():  # nnz = 0
    return lambda x: jnp.arange(5.0), vec()


@case
def dense_row():  # a conservation constraint under a stencil
    return lambda x: jnp.append(lap(x**2), x.sum()), vec()


@case
def dense_column():  # a continuation parameter in every row
    return lambda x: lap(x[:-1]) + x[-1] * jnp.exp(x[:-1]), vec()


@case
def arrowhead():  # dense row and dense column: one-sided colouring needs n colours
    return lambda x: jnp.append(lap(x[:-1]) - x[-1] * x[:-1], x[:-1] @ x[:-1] + x[-1]), vec()
