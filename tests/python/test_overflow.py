"""Finite gradients, however large, leave rows and their state finite."""

import numpy as np
import pytest
import recore
from numpy.testing import assert_allclose, assert_array_equal

RULES = [
    recore.RowWiseAdagrad(0.1),
    recore.Adam(0.1, weight_decay=0.1),
    recore.RMSprop(0.1, alpha=1, momentum=0.9),
    recore.Ftrl(0.1, lr_power=-2, keras=True),
    *(
        rule
        for keras in (False, True)
        for rule in (
            recore.SGD(1, keras=keras),
            recore.SGD(1, momentum=0.9, nesterov=True, keras=keras),
            recore.Adagrad(0.1, keras=keras),
            recore.Adam(0.1, keras=keras),
            recore.Adam(0.1, amsgrad=True, keras=keras),
            recore.RMSprop(0.1, keras=keras),
            recore.RMSprop(0.1, alpha=0.5, momentum=0.9, centered=True, keras=keras),
            recore.Ftrl(0.1, l1=0.1, keras=keras),
        )
    ),
]


def is_finite(table, keys):
    return all(np.isfinite(part).all() for part in table.read(keys, state=True))


@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_huge_gradients_and_the_steps_after_them_stay_finite(store, rule, dtype):
    table = store.create_table("t", 17, rule, recore.Normal(seed=1), dtype=dtype)
    sizes = np.float32([1e15, 1e19, 1e20, -1e30, 3e38])
    keys, grads = np.arange(len(sizes)), np.repeat(sizes[:, None], 17, 1)
    for factor in [1] * 30 + [-1, 0, 1] + [1e-38] * 30:
        table.update(keys, grads * np.float32(factor))
        assert is_finite(table, keys)
    table.update([7, 7], [[1e20] * 17, [-1e20] * 17])
    for _ in range(100):
        table.accumulate([8], [[1e18] * 17])
    table.step()
    table.accumulate([9], [[1] * 17], [0, 1], [1e10])
    table.scale_gradients(1e20)
    table.step()
    assert is_finite(table, [7, 8, 9]) and table.steps == 66


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_other_rows_of_the_step_keep_their_bits(store, rule):
    calm, wild = (store.create_table(name, 64, rule, recore.Normal(seed=1)) for name in "ab")
    for grads in np.random.default_rng(0).normal(size=(3, 4, 64)).astype(np.float32):
        calm.update([1, 2, 1], grads[:3])
        wild.update([1, 2, 1, 3], grads * np.float32([[1], [1], [1], [1e30]]))
    np.testing.assert_equal(wild.read([1, 2], state=True), calm.read([1, 2], state=True))


@pytest.mark.everywhere
def test_adam_takes_a_step_of_its_usual_size(store):
    table = store.create_table("t", 3, recore.Adam(0.1))
    for step in (1, 2):
        table.update([1], [[1e20, -1e20, 1]])
        assert_allclose(table.read([1]), np.array([[-0.1, 0.1, -0.1]]) * step, rtol=1e-4)


def test_the_decay_of_a_huge_row_is_a_gradient_like_any_other(store):
    table = store.create_table("t", 1, recore.Adam(0.1, weight_decay=0.1))
    table.write([1], [[1e25]])
    for _ in range(2):
        table.update([1], [[1]])
    assert is_finite(table, [1])


def test_a_rate_that_would_overflow_ftrl_leaves_it_finite(store):
    table = store.create_table("t", 1, recore.Ftrl(1e-37))
    table.update([1], [[100]])
    assert is_finite(table, [1])


def test_weights_that_overflow_before_they_meet_a_gradient_are_refused(store):
    table = store.create_table("t", 1, recore.SGD(1))
    table.accumulate([1], [[0]], [0, 1], [1e30])
    table.scale_gradients(1e30)
    with pytest.raises(recore.NonFiniteError):
        table.step()
    assert len(table) == 0


def test_no_norm_hides_a_sum_that_overflows_both_ways(store):
    table = store.create_table("t", 1)
    table.accumulate([1, 1], [[1e30], [-1e30]], [0, 1, 2], [1e30, 1e30])
    assert np.isnan([table.gradient_norm(order) for order in (1, 2, np.inf)]).all()


def test_a_table_that_allows_infinity_gets_it_only_where_it_is_given(store):
    table = store.create_table("t", 1, recore.SGD(2), nonfinite="allow")
    table.update([1, 2], [[np.inf], [3e38]])
    assert_array_equal(table.read([1, 2]), np.float32([[-np.inf], [-3e38]]))
