//! The arguments of a read, a write or an update, as the caller gave them, and running them as a `Call`.
//!
//! # Safety
//! The `unsafe` functions here need every part's arrays to be valid and in host memory, and no output to overlap
//! another array, except that rows may lie in one another's gaps. That must hold until they return.

use std::sync::Arc;

use recore_common::trace::{Layer, Span, TableAccess};
use recore_common::{Future, Result, bail, require};
use recore_copy::Stream;
use recore_copy::gpu::Device;
use recore_engine::{Bags, Gradients, Keys, Lookup, Matrix, MatrixMut, Missing, Pooling, Write};

use super::pointers::{In, RawSlice};
use crate::store::{Call, OpenTable, try_map};

/// A bag's row is the weighted sum of its keys' rows.
pub const RECORE_POOL_SUM: u32 = 0;
/// A bag's row is that sum over the number of its keys.
pub const RECORE_POOL_MEAN: u32 = 1;

/// Where a call's arrays may be, and what orders its work there.
pub type Gpu = (&'static Device, Stream);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Read,
    Write,
    Update,
    Accumulate,
}

impl Kind {
    /// What the header calls the array of rows.
    pub fn rows_name(self) -> &'static str {
        match self {
            Self::Read => "out",
            Self::Write => "rows",
            Self::Update | Self::Accumulate => "grads",
        }
    }
}

/// One table's part of a call. `rows`, `state` and `found` are outputs in a read, and otherwise inputs.
#[derive(Clone)]
pub struct TableArgs {
    pub kind: Kind,
    pub table: OpenTable,
    pub keys: RawSlice<u64>,
    pub bags: Option<(RawSlice<i64>, Pooling)>,
    pub weights: Option<RawSlice<f32>>,
    pub padding: Option<u64>,
    pub rows: RawSlice<f32>,
    pub stride: Option<usize>,
    pub state: Option<RawSlice<f32>>,
    pub found: Option<RawSlice<u8>>,
    pub missing: Missing,
}

impl TableArgs {
    /// `rows` is checked last, as it is among the arguments.
    pub fn new(
        kind: Kind,
        table: &OpenTable,
        keys: In<u64>,
        key_count: usize,
        rows: Result<RawSlice<f32>>,
    ) -> Result<Self> {
        Ok(Self {
            kind,
            table: table.clone(),
            keys: keys.into_raw("keys", key_count)?,
            bags: None,
            weights: None,
            padding: None,
            rows: rows?,
            stride: None,
            state: None,
            found: None,
            missing: Missing::Initial,
        })
    }

    pub fn set_bags(&mut self, offsets: RawSlice<i64>, mode: u32) -> Result<()> {
        let pooling = match mode {
            RECORE_POOL_SUM => Pooling::Sum,
            RECORE_POOL_MEAN => Pooling::Mean,
            _ => bail!(InvalidArgument, "mode is {mode}, not RECORE_POOL_SUM or _MEAN"),
        };
        self.bags = Some((offsets, pooling));
        Ok(())
    }

    pub unsafe fn keys(&self) -> Result<Keys<'_>> {
        let has_bags = self.bags.is_some();
        require!(has_bags || self.weights.is_none(), "weights need offsets: they weigh the keys of bags");
        // SAFETY: see the module.
        unsafe {
            let weights = self.weights.map(|weights| weights.get().into());
            let bags =
                self.bags.map(|(offsets, pooling)| Bags { offsets: offsets.get().into(), weights, pooling });
            Keys::new(self.keys.get(), bags, self.padding)
        }
    }

    /// The outputs must stay so for `'out`.
    unsafe fn lookup<'out>(&self) -> Result<Lookup<'_, 'out>> {
        // SAFETY: see the module.
        unsafe {
            let (table, keys) = (self.table.handle(), self.keys()?);
            let count = keys.rows();
            let matrix = |what, raw: RawSlice<f32>, stride, width| {
                MatrixMut::from_raw(what, raw.address as *mut f32, raw.len, stride, (count, width))
            };
            let out = matrix("out", self.rows, self.stride, table.width())?;
            let mut lookup = Lookup::new(table.clone(), keys, self.missing, out)?;
            if let Some(state) = self.state {
                lookup = lookup.with_state(matrix("state", state, None, table.state_width())?)?;
            }
            if let Some(found) = self.found { lookup.with_found(found.get_mut()) } else { Ok(lookup) }
        }
    }

    unsafe fn write(&self) -> Result<Write<'_>> {
        // SAFETY: see the module.
        let ((keys, rows), state) = unsafe { (self.inputs()?, self.state.map(|state| state.get())) };
        let table = self.table.handle();
        let state = state.map(|state| Matrix::new("state", state, None, (keys.rows(), table.state_width())));
        Write::new(table.clone(), keys, rows, state.transpose()?)
    }

    unsafe fn gradients(&self) -> Result<Gradients<'_>> {
        // SAFETY: see the module.
        let (keys, grads) = unsafe { self.inputs() }?;
        Gradients::new(self.table.handle().clone(), keys, grads)
    }

    unsafe fn inputs(&self) -> Result<(Keys<'_>, Matrix<'_>)> {
        // SAFETY: see the module.
        let (keys, rows) = unsafe { (self.keys()?, self.rows.get()) };
        let shape = (keys.rows(), self.table.handle().width());
        Ok((keys, Matrix::new(self.kind.rows_name(), rows, self.stride, shape)?))
    }
}

/// The parts are of one kind and one store, and there is at least one. The outputs must stay valid for `'out`.
unsafe fn to_call<'out>(parts: &[TableArgs]) -> Result<Call<'_, 'out>> {
    // SAFETY: see the module.
    unsafe {
        Ok(match parts[0].kind {
            Kind::Read => Call::Read(try_map(parts, |part| part.lookup())?),
            Kind::Write => Call::Write(try_map(parts, |part| part.write())?),
            Kind::Update => Call::Update(try_map(parts, |part| part.gradients())?),
            Kind::Accumulate => Call::Accumulate(try_map(parts, |part| part.gradients())?),
        })
    }
}

/// Begins the call's trace.
pub fn span(parts: &[TableArgs]) -> Span {
    let name = match parts[0].kind {
        Kind::Read if parts[0].bags.is_some() => "pool",
        Kind::Read => "read",
        Kind::Write => "write",
        Kind::Update => "update",
        Kind::Accumulate => "accumulate",
    };
    Span::call(Layer::Binding, name)
}

/// The parts' sizes, and a sample of their keys, for a trace.
pub unsafe fn describe(parts: &[TableArgs]) -> Vec<TableAccess> {
    let describe = |part: &TableArgs| {
        // SAFETY: see the module.
        let keys = unsafe { part.keys.get() };
        let rows = part.bags.map_or(keys.len(), |(offsets, _)| offsets.len.saturating_sub(1));
        let sample = TableAccess::sample_of(keys, parts.len());
        TableAccess { sample, ..part.table.handle().access(keys.len(), rows) }
    };
    parts.iter().map(describe).collect()
}

/// Runs `work` in the call's span. The keys must outlast it.
pub unsafe fn traced<T>(parts: &[TableArgs], span: Span, work: impl FnOnce() -> Result<T>) -> Result<T> {
    // SAFETY: see the module.
    span.around_described(|it| it.tables = unsafe { describe(parts) }, work)
}

pub unsafe fn run(parts: &[TableArgs]) -> Result<()> {
    // SAFETY: see the module.
    unsafe { to_call(parts) }?.run(parts[0].table.store().enter()?)
}

pub unsafe fn run_traced(parts: &[TableArgs]) -> Result<()> {
    // SAFETY: see the module.
    unsafe { traced(parts, span(parts), || run(parts)) }
}

/// `then` follows the call if it succeeds, before the future ends.
///
/// # Safety
/// As the module says, and for the outputs, until the future ends.
pub unsafe fn start(
    parts: &[TableArgs],
    then: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<Arc<Future>> {
    // SAFETY: the store copies the inputs now, and drops the outputs before it ends the future.
    parts[0].table.store().start(unsafe { to_call(parts) }?, then)
}
