//! One table's part of a read, a write or an update, checked against the table.

use std::sync::Arc;

use recore_common::{Result, require};

use super::{Batch, Keys, Matrix, MatrixMut, Outputs, TableHandle, check_mask};
use crate::schema::check_rate;
use crate::util::{DType, largest_bits};

/// What a key without a row reads as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Missing {
    /// The row that the table's initializer gives it.
    Initial,
    Zeros,
}

/// One table's part of a read. It borrows its keys for `'i`, and its outputs for `'o`.
#[non_exhaustive]
pub struct Lookup<'i, 'o> {
    pub table: Arc<TableHandle>,
    pub keys: Keys<'i>,
    pub missing: Missing,
    pub out: Outputs<'o>,
    /// Whether another core will read the rows. Taking its lines from it costs more than writing past the caches.
    pub is_for_another_core: bool,
    /// A scan counts as no use of its rows, so that cold ones stay cold. Servers send it exact rows.
    pub is_scan: bool,
}

impl<'i, 'o> Lookup<'i, 'o> {
    /// Reads a row for each key, or pools one for each bag.
    pub fn new(
        table: Arc<TableHandle>,
        keys: Keys<'i>,
        missing: Missing,
        rows: MatrixMut<'o>,
    ) -> Result<Self> {
        table.check_shape("out", rows.shape(), (keys.rows(), table.width()))?;
        let out = Outputs { rows, state: None, found: None };
        Ok(Self { table, keys, missing, out, is_for_another_core: false, is_scan: false })
    }

    /// Also reads each key's optimizer state, from the same moment as its row.
    pub fn with_state(mut self, state: MatrixMut<'o>) -> Result<Self> {
        require!(self.keys.bags.is_none(), "a pooled read has no optimizer state");
        self.out.state = Some(state);
        self.check_state().map(|()| self)
    }

    /// It is checked again as it runs, since the table may have been configured meanwhile.
    pub(crate) fn check_state(&self) -> Result<()> {
        let Some(state) = &self.out.state else { return Ok(()) };
        self.table.check_shape("state", state.shape(), (self.keys.rows(), self.table.state_width()))
    }

    /// Also marks the keys that have a row.
    pub fn with_found(mut self, found: &'o mut [u8]) -> Result<Self> {
        require!(self.keys.bags.is_none(), "a pooled read has no mask of found keys");
        check_mask(found, self.keys.rows())?;
        self.out.found = Some(found);
        Ok(self)
    }

    /// Copies the keys, so that the read can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Lookup<'static, 'o>> {
        let Self { table, keys, missing, out, is_for_another_core, is_scan } = self;
        Ok(Lookup { table, keys: keys.into_owned()?, missing, out, is_for_another_core, is_scan })
    }
}

/// One table's part of a write.
pub struct Write<'a> {
    pub table: Arc<TableHandle>,
    pub keys: Keys<'a>,
    pub rows: Matrix<'a>,
    pub state: Option<Matrix<'a>>,
    /// The settings that it was checked against.
    checked: u32,
}

impl<'a> Write<'a> {
    /// One row for each key. Its optimizer state starts afresh unless it is given.
    pub fn new(
        table: Arc<TableHandle>,
        keys: Keys<'a>,
        rows: Matrix<'a>,
        state: Option<Matrix<'a>>,
    ) -> Result<Self> {
        require!(keys.bags.is_none(), "a write takes one row a key, not bags");
        table.check_shape("rows", rows.shape(), (keys.rows(), table.width()))?;
        let write = Self { checked: table.tag(), table, keys, rows, state };
        write.check_settings().map(|()| write)
    }

    /// For when it runs, since the table may have been configured meanwhile.
    pub(crate) fn check_again(&self) -> Result<()> {
        if self.checked == self.table.tag() { Ok(()) } else { self.check_settings() }
    }

    fn check_settings(&self) -> Result<()> {
        let (table, count) = (&self.table, self.keys.rows());
        if let Some(state) = &self.state {
            table.check_shape("state", state.shape(), (count, table.state_width()))?;
        }
        check_fits(table.name(), table.settings().dtype, self.rows.runs(0..count))
    }

    /// Copies the inputs, so that the write can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Write<'static>> {
        let state = self.state.map(Matrix::into_owned).transpose()?;
        let (keys, rows) = (self.keys.into_owned()?, self.rows.into_owned()?);
        Ok(Write { table: self.table, keys, rows, state, checked: self.checked })
    }
}

/// Fails if rows of that type cannot hold these values.
pub fn check_fits<'a>(table: &str, dtype: DType, values: impl IntoIterator<Item = &'a [f32]>) -> Result<()> {
    require!(
        dtype != DType::Int8 || values.into_iter().all(|run| largest_bits(run) <= (f32::MAX / 4.0).to_bits()),
        "table {table:?} would hold int8 rows, which have no NaN, infinity or value near it"
    );
    Ok(())
}

/// One table's part of an update. Parts for the same table make one step.
pub struct Gradients<'a> {
    pub(crate) table: Arc<TableHandle>,
    pub(crate) lr: f64,
    pub(crate) batch: Batch<'a>,
}

impl<'a> Gradients<'a> {
    /// One gradient for each key, or for each bag. Notes the table's learning rate as it is now.
    pub fn new(table: Arc<TableHandle>, keys: Keys<'a>, grads: Matrix<'a>) -> Result<Self> {
        table.check_trainable()?;
        table.check_shape("grads", grads.shape(), (keys.rows(), table.width()))?;
        Ok(Self { lr: table.lr(), table, batch: Batch { keys, grads, scale: 1.0 } })
    }

    /// At this learning rate in place of the table's.
    pub fn at_rate(self, lr: f64) -> Result<Self> {
        check_rate("lr", lr).map(|()| Self { lr, ..self })
    }

    /// Multiplied by this, for `accumulate`.
    pub fn scaled(mut self, scale: f32) -> Self {
        self.batch.scale = scale;
        self
    }

    pub fn table(&self) -> &TableHandle {
        &self.table
    }

    /// Copies the inputs, so that the update can run after the caller has reused them.
    pub fn into_owned(self) -> Result<Gradients<'static>> {
        let Batch { keys, grads, scale } = self.batch;
        let batch = Batch { keys: keys.into_owned()?, grads: grads.into_owned()?, scale };
        Ok(Gradients { table: self.table, lr: self.lr, batch })
    }
}
