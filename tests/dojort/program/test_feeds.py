import numpy as np
import pytest

from dojort.dtypes import DType
from dojort.errors import InputError
from dojort.program.facts import Port
from dojort.program.feeds import checked_feeds


def port(dtype, shape=(2,), default=None):
    return Port(shape, dtype, default)


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        (DType.F32, [1.0, -2.0]),
        (DType.F32, np.array([1, -2], ">f4")),
        (DType.F32, np.array([1, -2], DType.BF16.numpy)),
        (DType.BF16, np.float16([1, -2])),
        (DType.I64, np.int32([1, -2])),
        (DType.I64, np.int64([1, -2])),
        (DType.I4, np.int8([1, -2])),
    ],
)
def test_gives_a_copy_in_the_ports_type(dtype, given):
    array = checked_feeds({"x": port(dtype)}, {"x": given})["x"]
    assert array.dtype == dtype.numpy and array.tolist() == [1, -2]
    assert not np.shares_memory(array, given)


@pytest.mark.parametrize(
    ("dtype", "feeds", "words"),
    [
        (DType.F32, {"Pixel": [1.0, 2.0]}, "did you mean 'pixels'"),
        (DType.F32, {}, r"'pixels' is missing.*float32\[2\]"),
        (DType.F32, [np.zeros(2)], "dict"),
        (DType.F32, {"pixels": np.zeros((1, 2))}, r"\[1, 2\].*\[2\]"),
        (DType.F32, {"pixels": [[1.0], 2.0]}, "not an array"),
        (DType.F32, {"pixels": np.uint8([1, 2])}, "uint8"),
        (DType.F32, {"pixels": ["1", "2"]}, "type"),
        (DType.F16, {"pixels": [1.0, 1e9]}, "do not fit"),
        (DType.I64, {"pixels": [1.0, 2.0]}, "float64"),
        (DType.I32, {"pixels": [1, 2**40]}, "do not fit"),
        (DType.U8, {"pixels": [1, -1]}, "do not fit"),
        (DType.BOOL, {"pixels": [1, 2]}, "bool"),
    ],
)
def test_refusals(dtype, feeds, words):
    with pytest.raises(InputError, match=words):
        checked_feeds({"pixels": port(dtype)}, feeds)


def test_a_default_may_be_left_out():
    ports = {"lr": port(DType.F32, (), 0.5)}
    assert (checked_feeds(ports, {})["lr"], checked_feeds(ports, {"lr": 2})["lr"]) == (0.5, 2)
