//! One call on any number of a store's tables.

use recore_cache::CachedBackend;
use recore_common::Result;
use recore_engine::{Backend, Gradients, Lookup, Mutation, Write};

/// It borrows its inputs for `'i` and its outputs for `'o`.
pub enum Call<'i, 'o> {
    Read(Vec<Lookup<'i, 'o>>),
    Write(Vec<Write<'i>>),
    Update(Vec<Gradients<'i>>),
    Accumulate(Vec<Gradients<'i>>),
}

impl<'o> Call<'_, 'o> {
    pub fn run(self, backend: &CachedBackend) -> Result<()> {
        match self {
            Self::Read(parts) => backend.lookup(parts),
            Self::Write(parts) => backend.apply(Mutation::Write(parts)).map(drop),
            Self::Update(parts) => backend.apply(Mutation::Update(parts)).map(drop),
            Self::Accumulate(parts) => backend.accumulate(parts),
        }
    }

    /// Copies the inputs.
    pub fn into_owned(self) -> Result<Call<'static, 'o>> {
        Ok(match self {
            Self::Read(parts) => Call::Read(try_map(parts, Lookup::into_owned)?),
            Self::Write(parts) => Call::Write(try_map(parts, Write::into_owned)?),
            Self::Update(parts) => Call::Update(try_map(parts, Gradients::into_owned)?),
            Self::Accumulate(parts) => Call::Accumulate(try_map(parts, Gradients::into_owned)?),
        })
    }
}

pub fn try_map<T, U>(items: impl IntoIterator<Item = T>, f: impl FnMut(T) -> Result<U>) -> Result<Vec<U>> {
    items.into_iter().map(f).collect()
}
