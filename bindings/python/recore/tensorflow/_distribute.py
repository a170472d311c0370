"""Several `tf.distribute` replicas, in one process or in many, with one table.

Each worker gathers all the replicas' gradients. It applies them to the tables that it holds itself, and the
first worker applies them to those on servers, while the others wait.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf

import recore

from ._autodiff.row_gradients import RowGradients


def has_workers(strategy: Any) -> bool:
    replicas = strategy.num_replicas_in_sync
    return bool(replicas > 1 and replicas > len(strategy.extended.worker_devices))


def is_first_worker(strategy: Any) -> bool:
    return not has_workers(strategy) or strategy.extended._id_in_cluster == 0


def from_first_worker(value: Any) -> Any:
    """An array or a number. A variable starts with the first worker's value on all of them."""
    if not has_workers(tf.distribute.get_strategy()):
        return value
    with tf.init_scope():
        return tf.Variable(value, trainable=False).numpy()


def _sum_over_workers(strategy: Any, value: tf.Tensor) -> tf.Tensor:
    each = strategy.experimental_distribute_values_from_function(lambda _: value)
    return strategy.reduce("SUM", each, None)


def wait_for_workers(strategy: Any) -> tf.Tensor:
    """In a graph, the time is taken after every earlier op on a table, and is an input of the wait."""
    return _sum_over_workers(strategy, tf.timestamp())


@contextmanager
def on_all_workers(strategy: Any) -> Iterator[None]:
    """Waits for the others to finish the block too. If any fails, all do."""
    try:
        yield
    except Exception:
        _sum_over_workers(strategy, tf.constant(1.0))
        raise
    if _sum_over_workers(strategy, tf.constant(0.0)) > 0:
        raise recore.InvalidArgumentError("another worker could not load its tables, and has said why")


def gathered(strategy: Any, keys: Any, values: Any, is_coalesced: bool, across_workers: bool) -> RowGradients:
    """In the order of the replicas, which is that of the whole batch."""
    if across_workers:
        keys, values = strategy.gather(keys, 0), strategy.gather(values, 0)
    else:
        keys, values = (tf.concat(strategy.experimental_local_results(it), 0) for it in (keys, values))
    gradients = RowGradients(values, keys)
    return gradients.coalesced() if is_coalesced else gradients
