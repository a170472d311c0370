"""Keras has no way for a weight to take its own gradient or hold its own values, so functions are wrapped.

Models that have no table behave as they did.
"""

import functools

import tensorflow as tf

import recore
from recore import _patching

around = functools.partial(_patching.around, decorator=tf.autograph.experimental.do_not_convert)

# AutoGraph would turn recore's errors into a StagingError.
recore.Error.ag_pass_through = True  # type: ignore[attr-defined]
