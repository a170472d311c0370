//! One table's part of a call, as the caller describes it, and its checked form.

use std::sync::Arc;

use recore_common::trace::{self, Layer, Span};
use recore_common::{Future, Result, bail, require};
use recore_copy::gpu::Array;
use recore_engine::{Bags, Gradients, Keys, Lookup, Matrix, Missing, Pooling, Write};

use super::pointers::{Buffer, BufferMut, In, Movable};
use super::table::TableHandle;
use crate::call::{Call, try_map};
use crate::store::Table;

/// A bag's row is the weighted sum of its keys' rows.
pub const RECORE_POOL_SUM: u32 = 0;
/// A bag's row is that sum over the number of its keys.
pub const RECORE_POOL_MEAN: u32 = 1;

/// What the parts of every kind of call have.
#[derive(Clone)]
pub struct Part {
    pub table: Table,
    keys: Buffer<u64>,
    bags: Option<(Buffer<i64>, Pooling)>,
    pub weights: Option<Buffer<f32>>,
    pub padding: Option<u64>,
    pub stride: Option<usize>,
}

#[derive(Clone)]
pub struct ReadPart {
    part: Part,
    out: BufferMut<f32>,
    pub state: Option<BufferMut<f32>>,
    pub found: Option<BufferMut<u8>>,
    pub missing: Missing,
}

#[derive(Clone)]
pub struct WritePart {
    part: Part,
    rows: Buffer<f32>,
    pub state: Option<Buffer<f32>>,
}

#[derive(Clone)]
pub struct GradientPart {
    part: Part,
    grads: Buffer<f32>,
}

/// Never empty, and all of one store.
#[derive(Clone)]
pub enum Parts {
    Read(Vec<ReadPart>),
    Write(Vec<WritePart>),
    Update(Vec<GradientPart>),
    Accumulate(Vec<GradientPart>),
}

/// Each of a call's buffers, with what it holds.
#[derive(Default)]
pub struct Buffers<'a> {
    pub buffers: Vec<&'a mut dyn Movable>,
    pub arrays: Vec<Array>,
}

impl<'a> Buffers<'a> {
    fn input<T>(
        &mut self,
        what: &'static str,
        buffer: Option<&'a mut Buffer<T>>,
        rows: Option<(usize, usize)>,
    ) {
        buffer.into_iter().for_each(|buffer| self.add(what, buffer, rows, false));
    }

    fn output<T>(
        &mut self,
        what: &'static str,
        buffer: Option<&'a mut BufferMut<T>>,
        rows: Option<(usize, usize)>,
    ) {
        buffer.into_iter().for_each(|buffer| self.add(what, buffer, rows, true));
    }

    fn add(
        &mut self,
        what: &'static str,
        buffer: &'a mut dyn Movable,
        rows: Option<(usize, usize)>,
        is_output: bool,
    ) {
        self.arrays.push(Array { what, range: buffer.span(), rows, is_output });
        self.buffers.push(buffer);
    }

    /// Adds what every part has, and gives the width and stride of its rows in bytes.
    fn part(&mut self, part: &'a mut Part) -> Option<(usize, usize)> {
        self.input("keys", Some(&mut part.keys), None);
        self.input("offsets", part.bags.as_mut().map(|(offsets, _)| offsets), None);
        self.input("weights", part.weights.as_mut(), None);
        let bytes = |floats: usize| floats.saturating_mul(size_of::<f32>());
        part.stride.map(|stride| (bytes(part.table.local.width()), bytes(stride)))
    }
}

impl Part {
    pub fn new(table: In<TableHandle>, keys: In<u64>, key_count: usize) -> Result<Self> {
        let (table, keys) = (table.get()?.clone(), keys.buffer("keys", key_count)?);
        Ok(Self { table, keys, bags: None, weights: None, padding: None, stride: None })
    }

    pub fn set_bags(&mut self, offsets: Buffer<i64>, mode: u32) -> Result<()> {
        let pooling = match mode {
            RECORE_POOL_SUM => Pooling::Sum,
            RECORE_POOL_MEAN => Pooling::Mean,
            _ => {
                bail!(InvalidArgument, "mode is {mode}, not RECORE_POOL_SUM or _MEAN");
            }
        };
        self.bags = Some((offsets, pooling));
        Ok(())
    }

    fn keys(&self) -> Result<Keys<'static>> {
        require!(
            self.weights.is_none() || self.bags.is_some(),
            "weights need offsets: they weigh the keys of bags"
        );
        let weights = self.weights.as_ref().map(|weights| weights.get().into());
        let bags = self.bags.as_ref().map(|(offsets, pooling)| Bags {
            offsets: offsets.get().into(),
            weights,
            pooling: *pooling,
        });
        Keys::new(self.keys.get(), bags, self.padding)
    }

    fn input(&self, what: &str, rows: &Buffer<f32>, keys: &Keys) -> Result<Matrix<'static>> {
        Matrix::new(what, rows.get(), self.stride, (keys.rows(), self.table.local.width()))
    }
}

impl ReadPart {
    pub fn new(part: Part, out: BufferMut<f32>) -> Self {
        Self { part, out, state: None, found: None, missing: Missing::Initial }
    }

    fn checked(&self) -> Result<Lookup<'static, 'static>> {
        let (table, keys) = (&self.part.table.local, self.part.keys()?);
        let rows = keys.rows();
        let out = self.out.matrix("out", self.part.stride, (rows, table.width()))?;
        let mut lookup = Lookup::new(table.clone(), keys, self.missing, out)?;
        if let Some(state) = &self.state {
            lookup = lookup.with_state(state.matrix("state", None, (rows, table.state_width()))?)?;
        }
        match &self.found {
            Some(found) => lookup.with_found(found.get()),
            None => Ok(lookup),
        }
    }
}

impl WritePart {
    pub fn new(part: Part, rows: Buffer<f32>) -> Self {
        Self { part, rows, state: None }
    }

    fn checked(&self) -> Result<Write<'static>> {
        let (table, keys) = (&self.part.table.local, self.part.keys()?);
        let rows = self.part.input("rows", &self.rows, &keys)?;
        let state = self
            .state
            .as_ref()
            .map(|state| Matrix::new("state", state.get(), None, (keys.rows(), table.state_width())));
        Write::new(table.clone(), keys, rows, state.transpose()?)
    }
}

impl GradientPart {
    pub fn new(part: Part, grads: Buffer<f32>) -> Self {
        Self { part, grads }
    }

    fn checked(&self) -> Result<Gradients<'static>> {
        let keys = self.part.keys()?;
        let grads = self.part.input("grads", &self.grads, &keys)?;
        Gradients::new(self.part.table.local.clone(), keys, grads)
    }
}

impl Parts {
    pub fn last(&mut self) -> &mut Part {
        let last = match self {
            Self::Read(parts) => parts.last_mut().map(|last| &mut last.part),
            Self::Write(parts) => parts.last_mut().map(|last| &mut last.part),
            Self::Update(parts) | Self::Accumulate(parts) => parts.last_mut().map(|last| &mut last.part),
        };
        last.expect("there is always a part")
    }

    pub fn append(&mut self, mut more: Self) -> Result<()> {
        self.last().table.check_same_store(&more.last().table)?;
        match (self, more) {
            (Self::Read(parts), Self::Read(more)) => parts.extend(more),
            (Self::Write(parts), Self::Write(more)) => parts.extend(more),
            (Self::Update(parts), Self::Update(more)) | (Self::Accumulate(parts), Self::Accumulate(more)) => {
                parts.extend(more)
            }
            _ => {
                bail!(InvalidArgument, "a call's parts must all be of one kind; make a second call");
            }
        }
        Ok(())
    }

    /// The call borrows the caller's buffers: its inputs until it is run or copied, its outputs until it ends.
    pub fn checked(&self) -> Result<Call<'static, 'static>> {
        Ok(match self {
            Self::Read(parts) => Call::Read(try_map(parts, ReadPart::checked)?),
            Self::Write(parts) => Call::Write(try_map(parts, WritePart::checked)?),
            Self::Update(parts) => Call::Update(try_map(parts, GradientPart::checked)?),
            Self::Accumulate(parts) => Call::Accumulate(try_map(parts, GradientPart::checked)?),
        })
    }

    pub fn buffers(&mut self) -> Buffers<'_> {
        let mut all = Buffers::default();
        match self {
            Self::Read(parts) => parts.iter_mut().for_each(|read| {
                let rows = all.part(&mut read.part);
                all.output("out", Some(&mut read.out), rows);
                all.output("state", read.state.as_mut(), None);
                all.output("found", read.found.as_mut(), None);
            }),
            Self::Write(parts) => parts.iter_mut().for_each(|write| {
                let rows = all.part(&mut write.part);
                all.input("rows", Some(&mut write.rows), rows);
                all.input("state", write.state.as_mut(), None);
            }),
            Self::Update(parts) | Self::Accumulate(parts) => parts.iter_mut().for_each(|gradients| {
                let rows = all.part(&mut gradients.part);
                all.input("grads", Some(&mut gradients.grads), rows);
            }),
        }
        all
    }

    fn all(&self) -> Vec<&Part> {
        match self {
            Self::Read(parts) => parts.iter().map(|it| &it.part).collect(),
            Self::Write(parts) => parts.iter().map(|it| &it.part).collect(),
            Self::Update(parts) | Self::Accumulate(parts) => parts.iter().map(|it| &it.part).collect(),
        }
    }

    /// Begins the call's trace.
    pub fn span(&self) -> Span {
        let name = match self {
            Self::Read(parts) if parts[0].part.bags.is_some() => "pool",
            Self::Read(_) => "read",
            Self::Write(_) => "write",
            Self::Update(_) => "update",
            Self::Accumulate(_) => "accumulate",
        };
        Span::call(Layer::Binding, name)
    }

    /// The keys must be on the host.
    pub fn describe(&self, details: &mut trace::Attributes) {
        let parts = self.all();
        let describe = |part: &&Part| {
            let keys = part.keys.get();
            let rows =
                part.bags.as_ref().map_or(keys.len(), |(offsets, _)| offsets.get().len().saturating_sub(1));
            trace::TableAccess {
                sample: trace::TableAccess::sample_of(keys, parts.len()),
                ..part.table.local.part(keys.len(), rows)
            }
        };
        details.tables = parts.iter().map(describe).collect();
    }

    /// As `span`, for a call in host memory.
    pub fn described(&self) -> Span {
        self.span().with(|it| self.describe(it))
    }

    /// `then` follows the call if it succeeds, before the future ends.
    pub fn start(&mut self, then: impl FnOnce() -> Result<()> + Send + 'static) -> Result<Arc<Future>> {
        let call = self.checked()?;
        self.last().table.store.start(call, then)
    }

    pub fn run(&mut self) -> Result<()> {
        self.described().around(|| self.run_in_span())
    }

    pub fn run_in_span(&mut self) -> Result<()> {
        let call = self.checked()?;
        self.last().table.store.run(call)
    }
}
