"""The accuracy contract from its definition, and data and weights that are meant to break it."""

import numpy as np

import convopt
from support.graphs import Graph

TOLERANCE = 2e-5
# Native code takes denormal values for zero, so a sum may lose one with each of its terms.
_UNDERFLOW = 1e-34


def one_layer(case, weights, bias=None):
    graph = Graph()
    x = graph.input("n", case.groups * case.inputs, *"hwd"[: len(case.kernel)])
    graph.Conv(x, weights, "" if bias is None else bias, **case.attributes)
    return graph.model()


class Preferring:
    """A cost model that takes one algorithm wherever the default could choose it."""

    name, is_time = "preferring", True

    def __init__(self, algorithm, variant=None):
        self.wanted = algorithm, variant

    def cost(self, candidate, target):
        return 1.0 if (candidate.algorithm, candidate.layer.variant) == self.wanted else 100.0


def worst_share(y, linear, x, weights, bias=None):
    return share_meter(linear, x, weights, bias)(y)


@np.errstate(all="ignore")
def share_meter(linear, x, weights, bias=None):
    """A function that gives a result's largest error, as a share of what its pixel is allowed.

    `linear(x, weights)` is the layer in float64, without its bias. Values that are not finite
    must be the same, and a silent window must give exactly the bias.
    """
    shift = 0 if bias is None else bias.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2))
    truth, sizes = linear(x, weights) + shift, linear(np.abs(x), np.abs(weights))
    is_finite = np.isfinite(truth)
    is_silent = np.broadcast_to(
        linear(np.abs(x), np.ones_like(weights)).max(1, keepdims=True) == 0, truth.shape
    )
    scales = np.where(is_finite, sizes + np.abs(shift), 0).max(1, keepdims=True)

    @np.errstate(all="ignore")
    def share(y):
        np.testing.assert_array_equal(np.where(is_finite, 0, y), np.where(is_finite, 0, truth))
        np.testing.assert_array_equal(y[is_silent], truth[is_silent])
        shares = np.abs(y - truth) / (TOLERANCE * scales + _UNDERFLOW)
        return np.nan_to_num(shares, nan=np.inf)[is_finite].max(initial=0)

    return share


def check_layer(sessions, linear, x, weights, bias=None):
    """Each session keeps the contract, and a bit-true one gives the native one's bits."""
    results = {name: session.run(None, {"x": x})[0] for name, session in sessions.items()}
    share = share_meter(linear, x, weights, bias)
    for name, y in results.items():
        assert share(y) <= 1, name
    if "bit-true" in results:
        np.testing.assert_array_equal(results["native"], results["bit-true"])


def _one_pixel(random, shape):
    """A mask of about one pixel in sixty, and of at least one."""
    mask = random.random((shape[0], 1, *shape[2:])) < 1 / 60
    mask.flat[random.integers(mask.size)] = True
    return mask


def _half(random, shape):
    """A mask of what lies beyond a slanted line, which so crosses tiles at every place."""
    places = sum(random.uniform(0.3, 1) * axis for axis in np.ogrid[tuple(map(slice, shape[2:]))])
    return places > np.median(places)


def _sentinel(value):
    return lambda random, shape: np.where(_one_pixel(random, shape), value, random.random(shape))


def _one_value(value):
    def make(random, shape):
        channel = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))
        is_chosen = _one_pixel(random, shape) & (channel == random.integers(shape[1]))
        return np.where(is_chosen, value, random.standard_normal(shape))

    return make


def _beside(quiet):
    return lambda random, shape: (
        random.standard_normal(shape) * np.where(_half(random, shape), 1, quiet)
    )


def _one_hot(random, shape):
    chosen = random.integers(shape[1], size=(shape[0], 1, *shape[2:]))
    return chosen == np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))


def _periodic(random, shape):
    axes = np.ogrid[tuple(map(slice, shape))][1:]
    waves = np.cos(sum(2 * np.pi * axis / random.choice([2, 3, 4, 32]) for axis in axes))
    return np.round(np.broadcast_to(waves, shape)) * np.where(_half(random, shape), 255, 0.5)


def _first_channel_loud(random, shape):
    """Each later product is then rounded at the size of the first."""
    x = random.random(shape) * 1e-7
    x[:, 0] = random.lognormal(0, 2, x[:, 0].shape)
    return x


HURTFUL = {
    "heavy tails": lambda random, shape: random.standard_cauchy(shape),
    "loud pixels": lambda random, shape: (
        random.standard_normal(shape) * random.lognormal(0, 3, (shape[0], 1, *shape[2:]))
    ),
    "sentinel -9999": _sentinel(-9999),
    "sentinel 300": _sentinel(300),
    "sentinel 1e35": _sentinel(1e35),
    "one NaN": _one_value(np.nan),
    "one infinity": _one_value(-np.inf),
    "one 65535": _one_value(65535),
    "silence beside noise": _beside(0),
    "hiss beside noise": _beside(3e-3),
    "one-hot": _one_hot,
    "two-hot": lambda random, shape: _one_hot(random, shape) + 1.0 * _one_hot(random, shape),
    "offset": lambda random, shape: 200.3 + random.standard_normal(shape) * 1e-3,
    "flat": lambda random, shape: np.full(shape, 200.3),
    "periodic": _periodic,
    "first channel loud": _first_channel_loud,
    "near 1e-25": lambda random, shape: _beside(1e-3)(random, shape) * 1e-25,
    "near 1e30": lambda random, shape: _beside(1e-3)(random, shape) * 1e30,
}


def hurtful(name, random, shape):
    return np.ascontiguousarray(HURTFUL[name](random, shape), np.float32)


def _banded(random, shape):
    outputs, inputs = np.ogrid[: shape[0], : shape[1]]
    is_inside = np.abs(outputs * shape[1] / shape[0] - inputs) <= shape[1] / 8
    return random.standard_normal(shape) * is_inside.reshape(
        *is_inside.shape, *[1] * (len(shape) - 2)
    )


def _uneven(random, shape):
    """As trained weights are, once a normalisation has been folded in."""
    weights = random.standard_t(4, shape)
    for axis, size in enumerate(shape):
        scales = random.lognormal(0, 1.5 if axis < 2 else 0.5, size)
        weights *= scales.reshape(-1, *[1] * (len(shape) - 1 - axis))
    return weights / np.abs(weights).max()


def _balanced(random, shape):
    """Each tap sums to zero over the inputs, so that no output shows how loud a grey pixel is."""
    weights = random.standard_normal(shape)
    return weights - weights.mean(1, keepdims=True) * (shape[1] > 1)


DENSE_WEIGHTS = {
    "normal": lambda random, shape: random.standard_normal(shape) * 0.1,
    "uneven": _uneven,
    "balanced": _balanced,
}
DESIGNED_WEIGHTS = {
    "banded": _banded,
    "one-signed": lambda random, shape: random.random(shape),
    "mean": lambda random, shape: np.full(shape, 1 / np.prod(shape[1:])),
    "integer": lambda random, shape: random.choice([-3, -2, -1, 1, 2, 5], shape) / 4,
}


def weights_of(name, random, shape):
    return np.float32((DENSE_WEIGHTS | DESIGNED_WEIGHTS)[name](random, shape))


def compile_preferring(model, shape, algorithm, variant=None, **options):
    return convopt.compile(
        model, {"x": shape}, cost_model=Preferring(algorithm, variant), **options
    )
