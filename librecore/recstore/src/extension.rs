//! What our client asks of a key space beyond RecStore's five methods.
//!
//! An ask travels in a field of a get that RecStore's own server skips. So the lack of an answer tells the two
//! servers apart, and harms neither.

use std::collections::BTreeMap;

use bytemuck::{cast_slice, cast_slice_mut};
use recore_common::Result;
use recore_engine::{
    Backend, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, Optimizer, ScanCursor, Settings, Write,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::space::{Space, table_name, tables};

/// The table of notes: numbers that clients agree on, under keys of their own. Zero is no note.
pub const NOTES: &str = "recstore-notes";
/// A note's 64 bits are held as two floats.
pub const NOTE_WIDTH: usize = 2;

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Ask {
    /// Gives a `Survey`.
    Survey,
    /// Gives a `Listing` of the rows of that width, or with none, of the notes.
    List { width: Option<usize>, from: ScanCursor },
    /// Gives the note.
    Note { key: u64 },
    /// Sets the note unless there is one, and gives the one that stands.
    Claim { key: u64, value: u64 },
    /// Drops the note, and gives zero.
    Forget { key: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct Survey {
    pub optimizer: Optimizer,
    /// How many there are of each width.
    pub rows: BTreeMap<usize, u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Listing {
    pub keys: Vec<u64>,
    pub next: Option<ScanCursor>,
}

pub fn note(store: &dyn Backend, key: u64) -> Result<u64> {
    let Some(table) = store.open_table(NOTES)? else { return Ok(0) };
    let (keys, mut value) = ([key], [0]);
    let out = MatrixMut::new("a note", cast_slice_mut(&mut value), (1, NOTE_WIDTH))?;
    store.lookup(vec![Lookup::new(table, Keys::new(&keys, None, None)?, Missing::Zeros, out)?])?;
    Ok(value[0])
}

impl Space {
    pub fn answer(&self, store: &dyn Backend, ask: Ask) -> Result<Value> {
        Ok(match ask {
            Ask::Survey => {
                // A table that fails here has just been dropped.
                let counts = tables(store)
                    .into_iter()
                    .filter_map(|it| Some((it.width(), store.table_stats(&it).ok()?.rows)));
                json!(Survey { optimizer: self.optimizer, rows: counts.collect() })
            }
            Ask::List { width, from } => {
                let mut listing = Listing::default();
                if let Some(table) = store.open_table(&width.map_or(NOTES.into(), table_name))? {
                    listing.next = store.list_keys(&table, from, &mut listing.keys)?;
                }
                json!(listing)
            }
            Ask::Note { key } => note(store, key)?.into(),
            Ask::Claim { key, value } => self.claim(store, key, value)?.into(),
            Ask::Forget { key } => {
                store
                    .open_table(NOTES)?
                    .map(|table| store.apply(Mutation::Delete(&table, &[key])).map(|it| it.count))
                    .transpose()?;
                0.into()
            }
        })
    }

    fn claim(&self, store: &dyn Backend, key: u64, value: u64) -> Result<u64> {
        let _alone = self.noting.lock().unwrap();
        if let standing @ 1.. = note(store, key)? {
            return Ok(standing);
        }
        let (table, keys, values) =
            (store.create_table(NOTES, NOTE_WIDTH, Settings::default().into(), true)?, [key], [value]);
        let row = Matrix::new("a note", cast_slice(&values), None, (1, NOTE_WIDTH))?;
        store
            .apply(Mutation::Write(vec![Write::new(table, Keys::new(&keys, None, None)?, row, None)?]))
            .map(drop)
            .map(|()| value)
    }
}
