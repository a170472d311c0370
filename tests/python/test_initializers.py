"""Initial rows are part of the stored format: these values must never change."""

import json
from pathlib import Path

import numpy as np
import pytest
import recore
from numpy.testing import assert_allclose, assert_array_equal

GOLDEN = json.loads(Path(__file__).with_name("initial_rows.json").read_text())
KEYS = [0, 1, 2**63, 2**64 - 1]


def mix64(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def mix32(x):
    x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
    x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
    return x ^ x >> 16


def draws(seed, key, count):
    """As docs/reference/tables.md gives it."""
    stream = mix64(key ^ mix64((seed + 0x9E3779B97F4A7C15) % 2**64))
    bits = [mix32(mix32((stream + n * 0x9E3779B9) % 2**32) ^ stream >> 32) for n in range(count)]
    return np.array([(word >> 8 | 1) / 2**24 for word in bits])


@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: case["init"])
@pytest.mark.everywhere
def test_golden_rows(store, case):
    table = store.create_table("golden", 3, init=getattr(recore, case["init"])(*case["arguments"]))
    assert_array_equal(table.read(KEYS), np.array(case["rows"], np.float32))


@pytest.mark.parametrize("key", KEYS)
def test_rows_follow_the_documented_formulas(store, key):
    u = draws(5, key, 2000)
    normal = np.sqrt(-2 * np.log(u[::2])) * np.sin(np.pi * (u[1::2] - 0.5))
    for init, expected in [
        (recore.Uniform(-1, 3, seed=5), -1 + 4 * u[:1000]),
        (recore.Xavier(2, fan_in=500, seed=5), (2 * u[:1000] - 1) * 2 * (6 / 1500) ** 0.5),
        (recore.Normal(1, 2, seed=5), 1 + 2 * normal),
    ]:
        assert_allclose(store.create_table(repr(init), 1000, init=init).read([key])[0], expected, atol=5e-6)


@pytest.mark.everywhere
def test_the_default_seed_is_the_names_fnv1a(store):
    assert store.create_table("foobar", 1, init=recore.Uniform()).init.seed == 0x85944171F73967E8


@pytest.mark.parametrize(
    ("init", "mean", "std"), [(recore.Uniform(), 0.5, 12**-0.5), (recore.Normal(), 0, 1)]
)
def test_values_are_spread_and_unrelated(store, init, mean, std):
    rows = store.create_table("t", 16, init=init).read(np.arange(100_000))
    assert_allclose([rows.mean(), rows.std()], [mean, std], atol=3e-3)
    correlations = np.corrcoef(np.hstack([rows[1:], rows[:-1]]).T) - np.eye(32)
    assert abs(correlations).max() < 0.015
