//! Word vectors as text: a word and its values on each line, with spaces or tabs between them. word2vec's and
//! fastText's first line has the number of words and the width. GloVe's has no such line.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};

/// Room for the widest row.
const MAX_LINE_BYTES: u64 = 4 << 20;
const SEPARATORS: [char; 2] = [' ', '\t'];

pub struct Vectors<R> {
    file: R,
    line: String,
    /// Whether `line` is the first word's, which `open` has read.
    is_unread: bool,
    pub line_number: u64,
    pub offset: u64,
    pub width: usize,
    /// As the header gives it, if there is one.
    stated: Option<u64>,
    words: u64,
}

impl<R: BufRead> Vectors<R> {
    pub fn open(file: R) -> Result<Self> {
        let (line, stated) = (String::new(), None);
        let mut this =
            Self { file, line, is_unread: false, line_number: 0, offset: 0, width: 0, stated, words: 0 };
        this.read_start()
            .context("it is neither safetensors, NumPy, Parquet or Arrow, nor word2vec or GloVe text")?;
        Ok(this)
    }

    fn read_start(&mut self) -> Result<()> {
        ensure!(self.next_line()?, "it has only blank lines");
        let (number, all) = (self.line_number, Vec::from_iter(fields(&self.line)));
        ensure!(!self.line.trim_end().contains('\r'), "its lines end in CR alone; save it with LF or CRLF");
        if let [words, width] = all[..]
            && let (Ok(words), Ok(width)) = (words.parse(), width.parse())
        {
            (self.stated, self.width) = (Some(words), width);
            return Ok(());
        }
        let values =
            self.line.split_once('\t').map_or_else(|| all[1..].into(), |it| Vec::from_iter(fields(it.1)));
        let are_numbers = !values.is_empty() && values.iter().all(|it| it.parse::<f32>().is_ok());
        let is_numbering =
            values.len() > 2 && values.iter().enumerate().all(|(at, it)| *it == at.to_string());
        ensure!(
            are_numbers || !self.line.contains([',', ';']),
            "line {number} has commas or semicolons; put spaces or tabs between values, and points in numbers"
        );
        ensure!(
            are_numbers && !is_numbering,
            "line {number} is not a word and its values; remove any title or header"
        );
        (self.width, self.is_unread) = (values.len(), true);
        Ok(())
    }

    /// Moves to the next that is not blank, and says whether there is one.
    fn next_line(&mut self) -> Result<bool> {
        loop {
            let mut bytes = std::mem::take(&mut self.line).into_bytes();
            bytes.clear();
            let len = self.file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? as u64;
            (self.line_number, self.offset) = (self.line_number + 1, self.offset + len);
            let number = self.line_number;
            ensure!(len < MAX_LINE_BYTES, "line {number} has over {MAX_LINE_BYTES} bytes");
            self.line = String::from_utf8(bytes).ok().filter(|it| !it.contains('\0')).with_context(|| {
                let binary =
                    if self.stated.is_some() { ", and word2vec's vectors with binary=False" } else { "" };
                format!("line {number} is not UTF-8 text; save text as UTF-8{binary}")
            })?;
            if number == 1 && self.line.starts_with('\u{feff}') {
                self.line.remove(0);
            }
            self.line.truncate(self.line.trim_end_matches([' ', '\t', '\r', '\n']).len());
            if len == 0 || !self.line.is_empty() {
                return Ok(len > 0);
            }
        }
    }

    /// Appends the next word's values, and gives the word.
    pub fn next(&mut self, values: &mut Vec<f32>) -> Result<Option<&str>> {
        if !std::mem::take(&mut self.is_unread) && !self.next_line()? {
            let (words, stated) = (self.words, self.stated.unwrap_or(self.words));
            ensure!(words == stated, "it has {words} words, but its first line says {stated}");
            return Ok(None);
        }
        self.words += 1;
        let (number, width, line) = (self.line_number, self.width, self.line.trim_start_matches(' '));
        let (word, rest) = split(line, width);
        let start = values.len();
        for field in fields(rest) {
            let value: f32 =
                field.parse().map_err(|_| anyhow!("line {number} has `{field:.40}`, which is no number"))?;
            if value.is_infinite() && field.ends_with(|it: char| it.is_ascii_digit()) {
                bail!("line {number} has {field:.40}, which is too large for float32");
            }
            values.push(value);
        }
        let count = values.len() - start;
        ensure!(!word.is_empty(), "line {number} has no word");
        ensure!(
            count == width,
            "line {number} has {count} values, but the file's first line calls for {width}"
        );
        Ok(Some(word))
    }
}

fn fields(text: &str) -> impl Iterator<Item = &str> + Clone {
    text.split(SEPARATORS).filter(|it| !it.is_empty())
}

/// A line's word, and its values. A word ends at a tab, or else at a space. Some of GloVe's have spaces in them,
/// which shows in there being too many fields, the first of which are no numbers.
fn split(line: &str, width: usize) -> (&str, &str) {
    if let Some((word, rest)) = line.split_once('\t') {
        return (word.trim_end_matches(' '), rest);
    }
    let is_text =
        |field: &str| !field.contains(|it: char| it.is_ascii_digit()) && field.parse::<f32>().is_err();
    let mut end = line.find(' ').unwrap_or(line.len());
    let more = fields(&line[end..]).take_while(|it| is_text(it));
    let extra =
        if more.clone().next().is_some() { (fields(line).count() - 1).saturating_sub(width) } else { 0 };
    for next in more.take(extra) {
        end = line.len() - line[end..].trim_start_matches(' ').len() + next.len();
    }
    line.split_at(end)
}
