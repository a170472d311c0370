//! One table's part of a call, as the caller describes it, and its checked form.

use recore_engine::{Bags, Error, Gradients, Keys, Lookup, Matrix, Missing, Pooling, Result, Write, require};

use super::pointers::{Buffer, BufferMut, In};
use super::table::TableHandle;
use crate::call::{Call, try_map};
use crate::store::Table;

/// A bag's row is the weighted sum of its keys' rows.
pub const RECORE_POOL_SUM: u32 = 0;
/// A bag's row is that sum over the number of its keys.
pub const RECORE_POOL_MEAN: u32 = 1;

/// What the parts of every kind of call have.
pub struct Part {
    pub table: Table,
    keys: Buffer<u64>,
    bags: Option<(Buffer<i64>, Pooling)>,
    pub weights: Option<Buffer<f32>>,
    pub padding: Option<u64>,
    pub stride: Option<usize>,
}

pub struct ReadPart {
    part: Part,
    out: BufferMut<f32>,
    pub state: Option<BufferMut<f32>>,
    pub found: Option<BufferMut<u8>>,
    pub missing: Missing,
}

pub struct WritePart {
    part: Part,
    rows: Buffer<f32>,
    pub state: Option<Buffer<f32>>,
}

pub struct GradientPart {
    part: Part,
    grads: Buffer<f32>,
}

/// Never empty, and all of one store.
pub enum Parts {
    Read(Vec<ReadPart>),
    Write(Vec<WritePart>),
    Update(Vec<GradientPart>),
    Accumulate(Vec<GradientPart>),
}

impl Part {
    pub fn new(table: In<TableHandle>, keys: In<u64>, key_count: usize) -> Result<Self> {
        let (table, keys) = (table.get()?.clone(), keys.buffer("keys", key_count)?);
        Ok(Self { table, keys, bags: None, weights: None, padding: None, stride: None })
    }

    pub fn set_bags(&mut self, offsets: Buffer<i64>, pooling: u32) -> Result<()> {
        let pooling = match pooling {
            RECORE_POOL_SUM => Pooling::Sum,
            RECORE_POOL_MEAN => Pooling::Mean,
            _ => {
                return Err(Error::InvalidArgument(format!(
                    "pooling is {pooling}, not RECORE_POOL_SUM or _MEAN"
                )));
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
                return Err(Error::InvalidArgument(
                    "a call's parts must all be of one kind; make a second call".into(),
                ));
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

    pub fn run(&mut self) -> Result<()> {
        let call = self.checked()?;
        self.last().table.store.run(call)
    }
}
