//! Gradients as a caller gives them.

use std::ops::Range;
use std::sync::Arc;

use recore_common::{Result, error};

use crate::kernels::math::largest_bits;
use crate::optimizer::check_rate;
use crate::{Kernels, Keys, Matrix, NonFinite, Table};

const ONE: u32 = 1f32.to_bits();

/// One table's part of an update. Parts for the same table make one step.
pub struct Gradients<'a> {
    pub(crate) table: Arc<Table>,
    pub(crate) lr: f64,
    pub(crate) batch: Batch<'a>,
}

impl<'a> Gradients<'a> {
    /// One gradient for each key, or for each bag. Notes the table's learning rate as it is now.
    pub fn new(table: Arc<Table>, keys: Keys<'a>, grads: Matrix<'a>) -> Result<Self> {
        table.check_trainable()?;
        table.check_shape("grads", grads.shape(), (keys.rows(), table.width()))?;
        Ok(Self { lr: table.lr(), table, batch: Batch { keys, grads, scale: 1.0 } })
    }

    /// At this learning rate in place of the table's.
    pub fn at_rate(self, lr: f64) -> Result<Self> {
        check_rate("lr", lr).map(|()| Self { lr, ..self })
    }

    /// The table that they are for.
    pub fn table(&self) -> &Table {
        &self.table
    }

    /// Copies the inputs, so that the update can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Gradients<'static>> {
        let Batch { keys, grads, scale } = self.batch;
        let batch = Batch { keys: keys.into_owned()?, grads: grads.into_owned()?, scale };
        Ok(Gradients { table: self.table, lr: self.lr, batch })
    }
}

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
        let largest = kernels.run(
            #[inline(always)]
            || {
                let mut largest = ONE;
                for run in self.grads.runs(rows) {
                    largest = largest_bits(run).max(largest);
                }
                [largest, largest_bits(weights)]
            },
        );
        largest.map(|bits| f64::from(f32::from_bits(bits))).iter().product::<f64>() * keys.len() as f64
    }
}

/// Whether the table takes a step with gradients that are, or are not, finite.
pub fn admit(table: &Table, finite: bool) -> Result<bool> {
    match table.settings().nonfinite {
        _ if finite => Ok(true),
        NonFinite::Allow => Ok(true),
        NonFinite::Skip => Ok(false),
        NonFinite::Refuse => Err(error!(
            NonFinite,
            "a gradient or weight for table {:?} is NaN or infinite, or sums to infinity, so nothing was changed; \
             a table made with nonfinite=\"skip\" leaves out such steps",
            table.name()
        )),
    }
}
