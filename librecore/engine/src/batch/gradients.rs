//! Gradients as a caller gives them.

use std::ops::Range;

use super::{Keys, Matrix};
use crate::util::{Kernels, largest_bits};

const ONE: u32 = 1f32.to_bits();

/// One call's gradients for one table.
pub struct Batch<'a> {
    /// Alone, or in bags.
    pub keys: Keys<'a>,
    /// One for each key or bag.
    pub grads: Matrix<'a>,
    /// What they are all multiplied by.
    pub scale: f32,
}

impl Batch<'_> {
    /// The most that these rows can add to any value of any key's gradient, before `scale`. It is NaN or
    /// infinite if, and only if, a gradient or weight that reaches a key is.
    ///
    /// A gradient counts as at least 1, since a weight is scaled before it meets one, and could overflow alone.
    pub(crate) fn bound(&self, rows: Range<usize>, kernels: Kernels) -> f64 {
        let bound = self.bound_of_all(rows.clone(), kernels);
        if bound.is_finite() { bound } else { self.bound_of_terms(rows) }
    }

    /// Leaves out padding and empty bags.
    #[cold]
    fn bound_of_terms(&self, rows: Range<usize>) -> f64 {
        let mut bound = 0.0;
        self.keys.for_each_term(rows, 1.0, |at, row, weight| {
            if self.keys.padding != Some(self.keys.ids[at]) {
                let largest =
                    f32::from_bits(largest_bits(self.grads.row(row, self.grads.shape().1)).max(ONE));
                bound += f64::from(largest) * f64::from(weight.abs());
            }
        });
        bound
    }

    fn bound_of_all(&self, rows: Range<usize>, kernels: Kernels) -> f64 {
        let keys = self.keys.keys_of(rows.clone());
        let weights = self.keys.bags.as_ref().and_then(|bags| bags.weights.as_deref());
        let weights = weights.map_or(&[1.0][..], |weights| &weights[keys.clone()]);
        let largest = inlined!(kernels.run(), || {
            let mut largest = ONE;
            for run in self.grads.runs(rows) {
                largest = largest_bits(run).max(largest);
            }
            [largest, largest_bits(weights)]
        });
        largest.map(|bits| f64::from(f32::from_bits(bits))).iter().product::<f64>() * keys.len() as f64
    }
}

/// Gradients that wait for a step: copies of the batches as they came, bags unexpanded.
#[derive(Default)]
pub struct PendingGradients {
    pub(super) batches: Vec<Batch<'static>>,
    pub(super) keys: usize,
    /// As `Step::bound`.
    pub(super) bound: f64,
    /// The last step's buffers. Reusing them spares the next step its page faults.
    pub(super) spare: Vec<Vec<f32>>,
}

impl PendingGradients {
    pub(super) fn discard(&mut self) {
        if !self.batches.is_empty() {
            self.spare = self.batches.drain(..).rev().map(|batch| batch.grads.into_buffer()).collect();
        }
        (self.keys, self.bound) = (0, 0.0);
    }

    pub(super) fn scale(&mut self, factor: f64) {
        self.batches.iter_mut().for_each(|batch| batch.scale *= factor as f32);
        self.bound = match self.batches.len() {
            0 => 0.0,
            _ if self.batches.iter().all(|batch| batch.scale.is_finite()) => self.bound * factor.abs(),
            _ => f64::NAN,
        };
    }
}
