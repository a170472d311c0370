//! A table as word2vec's or GloVe's text. Each value has the fewest digits that read back as the same float.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::fs;
use std::io::Write as _;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use recore_engine::{SavedRows, key_of_text};
use recore_frozen::SourceTable;

use super::rows::read;
use crate::output::Output;

/// A table has only keys. Without a list of `words`, they are written as int64.
pub fn write(table: &SourceTable, output: &Output, words: Option<&Path>, has_header: bool) -> Result<u64> {
    let list =
        words.map(|path| fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display())));
    let list = list.transpose()?;
    let words = list.as_deref().map(|list| {
        let words = list.trim_start_matches('\u{feff}').lines();
        HashMap::<u64, &str>::from_iter(words.map(|word| (key_of_text(word.as_bytes()), word)))
    });
    let (width, put) =
        (table.description.width, |text: &str| output.stream(|mut file| file.write_all(text.as_bytes())));
    if has_header {
        put(&format!("{} {width}\n", table.row_count))?;
    }
    let mut text = String::new();
    read(table, "exporting", |SavedRows { keys, rows, .. }| {
        text.clear();
        for (key, row) in keys.iter().zip(rows.chunks(width)) {
            match &words {
                None => write!(text, "{}", key.cast_signed())?,
                Some(words) => {
                    let word = words
                        .get(key)
                        .with_context(|| format!("--words has no word for key {}", key.cast_signed()))?;
                    let is_one_field = !word.is_empty() && !word.contains([' ', '\t', '\r']);
                    ensure!(
                        is_one_field,
                        "the word {word:?} is empty or has a space, which this format cannot hold"
                    );
                    text += word;
                }
            }
            row.iter().try_for_each(|value| write!(text, " {value:?}"))?;
            text.push('\n');
        }
        put(&text)
    })?;
    Ok(table.row_count)
}
