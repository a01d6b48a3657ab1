import ml_dtypes
import numpy as np
import pytest

from dojort import cfloat
from dojort.errors import InputError

SIGNED = {"1_4_3": 128, "1_5_2": 128, "shp": 32768}  # Codes without the sign

VECTORS = [
    ("1_4_3", 7, {1: 2**-10, 7: 7 / 1024, 8: 1 / 64, 0x38: 1, 0x3C: 1.5, 0xC0: -2, 0x78: 256, 0x7F: 480}),
    ("1_4_3", 0, {1: 0.125, 7: 0.875, 8: 2, 0x7F: 61440}),
    ("1_4_3", 63, {1: 2**-66, 0x7F: 1.875 * 2**-48}),
    ("1_5_2", 15, {1: 2**-17, 3: 3 * 2**-17, 4: 2**-14, 0x3C: 1, 0x7C: 65536, 0x7F: 114688}),
    ("shp", 15, {1: 2**-25, 0x3FF: 1023 * 2**-25, 0x400: 2**-14, 0x3C00: 1, 0x7C00: 65536, 0x7FFF: 131008}),
    ("uhp", None, {0: 0, 0x400: 2**-30, 0x7C00: 1, 0x8000: 2, 0xFBFF: 4292870144, 0xFC00: np.inf, 0xFE00: np.nan}),
]


@pytest.mark.parametrize(("fmt", "bias", "values"), VECTORS)
def test_vectors(fmt, bias, values):
    decoded = cfloat.decode(list(values), fmt, bias=bias)
    assert decoded.dtype == np.float32
    np.testing.assert_array_equal(decoded, np.array(list(values.values()), np.float64))
    codes = cfloat.encode(decoded, fmt, bias=bias)
    assert codes.tolist() == list(values) and codes.dtype == (np.uint8 if fmt[0] == "1" else np.uint16)


def test_rounding_and_clamping():
    x = [0.0004, 0.01, 0.012, 0.3, 3.3, 1000, np.inf, -np.inf, np.nan, -np.nan, -1e-9, 1e300]
    assert cfloat.encode(x, "1_4_3", bias=7).tolist() == [0, 7, 8, 0x2A, 0x45, 127, 127, 255, 127, 127, 128, 127]


def test_uhp_flushes_overflows_and_has_no_sign():
    np.testing.assert_array_equal(cfloat.decode([1, 0x3FF, 0xFC01], "uhp"), [0, 0, np.nan])
    x = [0.99 * 2**-30, 0.99999 * 2**-30, 1e-40, -0.0, 4292870145, 2**32, 1e38, -1, -np.inf]
    assert cfloat.encode(x, "uhp").tolist() == [0, 0x400, 0, 0, 0xFBFF, 0xFC00, 0xFC00, 0xFE00, 0xFE00]
    codes = np.arange(0x400, 0xFC01)
    np.testing.assert_array_equal(cfloat.encode(cfloat.decode(codes, "uhp"), "uhp"), codes)


@pytest.mark.parametrize("fmt", SIGNED)
def test_every_code_survives_a_round_trip_at_every_bias(fmt):
    codes, biases = np.arange(2 * SIGNED[fmt]), np.arange(64)[:, None]
    assert (cfloat.encode(cfloat.decode(codes, fmt, biases), fmt, biases) == codes).all()


@pytest.mark.parametrize("fmt", SIGNED)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bias", [0, 11, 63])
def test_every_midpoint_and_its_neighbours(fmt, dtype, bias):
    values = cfloat.decode(np.arange(SIGNED[fmt]), fmt, bias).astype(dtype)
    middle, lower = (values[:-1] + values[1:]) / 2, np.arange(SIGNED[fmt] - 1)
    np.testing.assert_array_equal(cfloat.encode(np.nextafter(middle, 0), fmt, bias), lower)
    np.testing.assert_array_equal(cfloat.encode(middle, fmt, bias), lower + lower % 2)
    np.testing.assert_array_equal(cfloat.encode(np.nextafter(middle, np.inf), fmt, bias), lower + 1)


@pytest.mark.parametrize(
    ("fmt", "value"), [("1_4_3", 0.0003), ("1_4_3", -0.009), ("1_4_3", 1.95), ("1_5_2", 0.3), ("uhp", 1.0002)]
)
def test_stochastic_rounding_is_unbiased_and_repeats(fmt, value):
    x = np.full(40_000, value, np.float32)
    codes = cfloat.encode(x, fmt, rng=np.random.default_rng(1))
    low, high = np.unique(codes)
    assert high == low + 1
    decoded = cfloat.decode(codes, fmt).astype(np.float64)
    assert abs(decoded.mean() - value) < 4 * decoded.std() / 200
    assert (codes == cfloat.encode(x, fmt, rng=1)).all() and (codes != cfloat.encode(x, fmt, rng=2)).any()


def test_stochastic_rounding_keeps_exact_values():
    codes = np.tile(np.arange(256), 50)
    np.testing.assert_array_equal(cfloat.encode(cfloat.decode(codes, "1_4_3"), "1_4_3", rng=0), codes)


def test_scalars_empty_arrays_and_narrow_floats():
    assert cfloat.encode(1, "1_4_3") == cfloat.encode(np.ones(1, ml_dtypes.bfloat16), "1_4_3") == 0x38
    assert cfloat.decode(0x38, "1_4_3") == 1
    assert cfloat.decode(cfloat.encode(np.zeros((0, 2)), "shp"), "shp").shape == (0, 2)


def test_the_fitting_bias_is_the_greatest_that_does_not_clamp():
    maxima = np.array([480, 481, 1, 0, 1e-30, 1e30, np.inf, np.nan], np.float32)
    assert cfloat.fitting_bias(maxima, "1_4_3").tolist() == [7, 6, 15, 63, 63, 0, 0, 0]


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (cfloat.encode, (1.0, "e4m3"), "unknown format"),
        (cfloat.encode, (1.0, "1_4_3", 64), "from 0 to 63"),
        (cfloat.encode, (1.0, "1_4_3", 7.5), "an integer"),
        (cfloat.encode, (1.0, "uhp", 7), "always 31"),
        (cfloat.encode, (1j, "shp"), "real numbers"),
        (cfloat.decode, (256, "1_5_2"), "from 0 to 255"),
        (cfloat.decode, (1.0, "shp"), "must be integers"),
    ],
)
def test_refusals(function, arguments, message):
    with pytest.raises(InputError, match=message):
        function(*arguments)
