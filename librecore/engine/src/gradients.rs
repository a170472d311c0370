//! Gradients as a caller gives them.

use std::ops::Range;
use std::sync::Arc;

use crate::kernels::math::all_finite;
use crate::{Error, Kernels, Keys, Matrix, NonFinite, Result, Table};

/// One table's part of an update. Parts for the same table make one step.
pub struct Gradients<'a> {
    pub(crate) table: Arc<Table>,
    pub(crate) lr: f64,
    pub(crate) batch: Batch<'a>,
}

impl<'a> Gradients<'a> {
    /// One gradient for each key, or for each bag. Notes the table's learning rate as it is now.
    pub fn new(table: Arc<Table>, keys: Keys<'a>, grads: Matrix<'a>) -> Result<Self> {
        table.check_shape("grads", grads.shape(), (keys.rows(), table.width()))?;
        Ok(Self { lr: table.lr(), table, batch: Batch { keys, grads, scale: 1.0 } })
    }

    /// Copies the inputs, so that the update can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Gradients<'static>> {
        let Batch { keys, grads, scale } = self.batch;
        let batch = Batch { keys: keys.into_owned()?, grads: grads.into_owned()?, scale };
        Ok(Gradients { table: self.table, lr: self.lr, batch })
    }
}

pub struct Batch<'a> {
    pub keys: Keys<'a>,
    pub grads: Matrix<'a>,
    pub scale: f32,
}

impl Batch<'_> {
    /// Whether these rows of gradients, and their weights, are free of NaN and infinity.
    pub fn is_finite(&self, rows: Range<usize>, kernels: Kernels) -> bool {
        let weights = self.keys.bags.as_ref().and_then(|bags| bags.weights.as_deref());
        let weights = weights.map_or(&[][..], |weights| &weights[self.keys.keys_of(rows.clone())]);
        kernels.run(
            #[inline(always)]
            || {
                let mut finite = all_finite(weights);
                for run in self.grads.runs(rows) {
                    finite &= all_finite(run);
                }
                finite
            },
        )
    }
}

/// Whether the table takes a step with gradients that are, or are not, finite.
pub fn admit(table: &Table, finite: bool) -> Result<bool> {
    match table.settings().nonfinite {
        _ if finite => Ok(true),
        NonFinite::Allow => Ok(true),
        NonFinite::Skip => Ok(false),
        NonFinite::Refuse => Err(Error::NonFinite(format!(
            "a gradient or weight for table {:?} is NaN or infinite, so nothing was changed; \
             a table made with nonfinite=\"skip\" leaves out such steps",
            table.name()
        ))),
    }
}
