//! Rows from word vectors in text.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek};

use anyhow::{Context, Result, ensure};
use recore_engine::key_of_text;

use super::chunks::{Choice, Chunk, KeyType, Shape, Source};
use crate::formats::vectors::Vectors;

/// If this many words at a file's start all end in a number, they may be ids, or the rows' first values.
const SAMPLED_WORDS: usize = 1000;

pub struct Words {
    vectors: Vectors<BufReader<File>>,
    size: u64,
    key_type: KeyType,
}

impl Words {
    pub fn open(mut file: File, choice: &Choice) -> Result<Self> {
        let start = Vectors::open(BufReader::new(&file))?;
        ensure!(
            choice.rows.or(choice.keys).is_none() && choice.keys_file.is_none() && !choice.is_dense,
            "it is text, whose words are its keys, so there is nothing to choose"
        );
        let is_unsure = choice.key_type.is_none() && has_only_numbers(start)?;
        ensure!(
            !is_unsure,
            "its words are numbers, or end in one; pass --key-type integer to use them as keys, or text to hash them; \
             save a matrix that has no words as .npy"
        );
        file.rewind()?;
        let (size, key_type) = (file.metadata()?.len(), choice.key_type.unwrap_or(KeyType::Text));
        Ok(Self { vectors: Vectors::open(BufReader::with_capacity(1 << 20, file))?, size, key_type })
    }
}

fn has_only_numbers(mut vectors: Vectors<impl BufRead>) -> Result<bool> {
    for sampled in 0..SAMPLED_WORDS {
        match vectors.next(&mut Vec::new())?.and_then(|word| word.rsplit(' ').next()) {
            Some(end) if end.parse::<f64>().is_ok() => {}
            Some(_) => return Ok(false),
            None => return Ok(sampled > 0),
        }
    }
    Ok(true)
}

fn parse_key(word: &str) -> Option<u64> {
    word.parse().ok().or_else(|| word.parse().ok().map(i64::cast_unsigned))
}

impl Source for Words {
    fn shape(&self) -> Shape {
        let width = Some(self.vectors.width as u64);
        Shape { width, rows: None, state_width: 0, has_keys: true, origin: None, guess: None, columns: None }
    }

    fn read(&mut self, at_once: usize, _: bool, take: &mut dyn FnMut(Chunk) -> Result<()>) -> Result<()> {
        loop {
            let (mut keys, mut rows) = (Vec::new(), Vec::new());
            while keys.len() < at_once {
                let Some(word) = self.vectors.next(&mut rows)? else { break };
                let key = if self.key_type == KeyType::Text {
                    Some(key_of_text(word.as_bytes()))
                } else {
                    parse_key(word)
                };
                keys.push(key.with_context(|| {
                    format!("the word of line {} is no 64-bit integer", self.vectors.line_number)
                })?);
            }
            if keys.is_empty() {
                return Ok(());
            }
            take(Chunk {
                keys,
                rows,
                state: Vec::new(),
                done: self.vectors.offset as f64 / self.size as f64,
            })?;
        }
    }
}
