//! What every kind of file gives an import.

use anyhow::Result;
use clap::ValueEnum;

use crate::inputs::Input;
use crate::origin::Origin;

/// What the flags say of where a file's keys and rows are.
#[derive(Default)]
pub struct Choice<'a> {
    /// Each is the name of a tensor or a column.
    pub rows: Option<&'a str>,
    pub keys: Option<&'a str>,
    pub keys_file: Option<&'a Input>,
    /// Row i has key i.
    pub is_dense: bool,
    pub key_type: Option<KeyType>,
}

/// What the words of a text file are.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum KeyType {
    /// Each word's key is its hash
    Text,
    /// Each word is its own key
    Integer,
}

/// What is known of a file before its rows are read.
pub struct Shape {
    /// Only a file with no rows may have none.
    pub width: Option<u64>,
    pub rows: Option<u64>,
    /// The floats of optimizer state that it has for a row.
    pub state_width: u64,
    pub has_keys: bool,
    pub origin: Option<Origin>,
    /// A sentence that says what was chosen, if neither a flag nor the file said.
    pub guess: Option<String>,
    /// Where its keys and rows are, in words. The parts of a data set must agree on it.
    pub columns: Option<String>,
}

/// Whether a column or a tensor is named as ids usually are, as in `id`, `item_key` or `userId`.
pub fn is_named_as_ids(name: &str) -> bool {
    let last = name.rsplit(['_', '-', '.', ' ', '/']).next().unwrap_or(name).to_lowercase();
    matches!(last.trim_end_matches('s'), "id" | "key" | "word" | "token")
        || ["Id", "ID", "Ids", "IDs"].iter().any(|end| name.ends_with(end))
}

pub struct Chunk {
    pub keys: Vec<u64>,
    pub rows: Vec<f32>,
    pub state: Vec<f32>,
    /// The share of the file that has now been read.
    pub done: f64,
}

pub trait Source {
    fn shape(&self) -> Shape;

    /// Gives `take` its rows, at most `at_once` at a time.
    fn read(
        &mut self,
        at_once: usize,
        with_state: bool,
        take: &mut dyn FnMut(Chunk) -> Result<()>,
    ) -> Result<()>;
}
