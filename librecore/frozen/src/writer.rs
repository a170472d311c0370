//! Writing a frozen file, from start to end and in bounded memory.
//!
//! Dense keys' rows come first, in the order of the keys. The others follow, hottest first: those whose optimizer
//! state has seen the most. So the rows that most reads want share few pages.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io::{BufWriter, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use recore_common::{Result, bail, interrupt, random, require};
use recore_engine::{DType, Format, Rounding, SavedRows, check_fits, is_url};

use crate::buckets::{BucketWriter, Hashing};
use crate::dense::{Histogram, KEYS_PER_WORD, MAX_DENSE_KEYS, Word};
use crate::layout::{Footer, Items, TableEntry, header};
use crate::section::{Output, cannot_write};
use crate::sorter::Sorter;
use crate::source::{RowSource, SourceTable};

const KEY_BYTES: usize = size_of::<u64>();

pub struct Freezer<'a> {
    source: RowSource<'a>,
    tables: Vec<SourceTable<'a>>,
    dtype: Option<DType>,
    /// The bytes that each of its two sorts holds.
    pub sort_memory: usize,
    /// Gets the `work` as it is done.
    pub progress: &'a dyn Fn(u64),
}

impl<'a> Freezer<'a> {
    /// Of those tables, or else all. Without a `dtype`, each keeps its own.
    pub fn new(source: RowSource<'a>, only: Option<Vec<String>>, dtype: Option<DType>) -> Result<Self> {
        let names = BTreeSet::from_iter(only.map_or_else(|| source.names(), Ok)?);
        require!(!names.is_empty(), "there is no table to freeze");
        let tables = names.iter().map(|name| source.table(name)).collect::<Result<_>>()?;
        Ok(Self { source, tables, dtype, sort_memory: 64 << 20, progress: &|_| {} })
    }

    /// Two for each row: one as it is read, and one as it is written.
    pub fn work(&self) -> u64 {
        self.tables.iter().map(|table| 2 * table.row_count).sum()
    }

    /// The file gets its name, in place of any other, once it is whole and on the disk. Returns its rows.
    pub fn write_file(&self, name: &str) -> Result<u64> {
        require!(!is_url(name), "a frozen file is written to a path, or to an s3:// URL");
        let (path, failed) = (Path::new(name), |cause| cannot_write(name, cause));
        if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            bail!(AlreadyExists, "cannot write {name}: it is not a regular file");
        }
        let directory = path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        // Read-only, since overwriting it would fail the processes that have it open.
        builder.prefix("recore-").suffix(".partial").permissions(Permissions::from_mode(0o444));
        let file = builder.tempfile_in(directory).map_err(failed)?;
        let mut buffered = BufWriter::with_capacity(4 << 20, file.as_file());
        let rows = self.write(&mut buffered, name, directory)?;
        buffered.flush().and_then(|()| file.as_file().sync_all()).map_err(failed)?;
        drop(buffered);
        let named = file.persist(path).map_err(|it| it.error);
        named.and_then(|_| File::open(directory)?.sync_all()).map(|()| rows).map_err(failed)
    }

    /// Messages call the file `name`. What does not fit in memory is sorted in `scratch`. Returns its rows.
    pub fn write(&self, file: &mut dyn Write, name: &str, scratch: &Path) -> Result<u64> {
        let mut output = Output { name, file, salt: random(), offset: 0 };
        output.write(&header())?;
        let write = |table| self.write_table(table, &mut output, scratch);
        let tables = self.tables.iter().map(write).collect::<Result<Vec<_>>>()?;
        let rows = tables.iter().map(|table| table.rows).sum();
        let checkpoint = self.source.checkpoint().and_then(|it| serde_json::value::to_raw_value(&it).ok());
        output.write(&Footer { salt: output.salt, checkpoint, tables }.encode()?).map(|()| rows)
    }

    fn write_table(&self, table: &SourceTable, output: &mut Output, scratch: &Path) -> Result<TableEntry> {
        let source = table.description.clone();
        let (dtype, hint) = (self.dtype.unwrap_or(source.schema.settings.dtype), source.schema.dense_keys);
        let (format, hint) = (Format::new(dtype, source.width), hint.min(MAX_DENSE_KEYS));
        let hashed = Sorter::new(size_of::<u64>(), self.sort_memory / 2, scratch);
        let mut index =
            Index { hashing: Hashing::new(output.salt, 0), hashed, words: vec![], dense: (0, 0), rows: 0 };

        output.section(Items::rows(format), |push| {
            let mut place = |index: &mut Index, keyed: &[u8]| {
                let (key, cell) = keyed.split_at(KEY_BYTES);
                index.add(bytemuck::pod_read_unaligned(key)).and_then(|()| push(cell))?;
                if index.rows.is_multiple_of(4096) { self.report(4096) } else { Ok(()) }
            };
            if hint == 0 && source.state_width() == 0 {
                return self.read(table, format, |_, _, keyed| place(&mut index, keyed));
            }
            let mut sorter = Sorter::new(KEY_BYTES + format.bytes(), self.sort_memory, scratch);
            let (mut histogram, optimizer) = (Histogram::new(), source.schema.settings.optimizer);
            self.read(table, format, |key, state, keyed| {
                if key < hint {
                    histogram.add(key);
                    return sorter.push(key, keyed);
                }
                let heat: f32 = optimizer.squared_gradients(state).iter().sum();
                sorter.push(!u64::from(heat.abs().to_bits()), keyed)
            })?;
            index.dense = histogram.bound();
            sorter.drain(|_, keyed| place(&mut index, keyed))
        })?;

        let Index { hashed, words, dense: (dense_keys, dense_rows), rows, .. } = index;
        let mut entry = TableEntry { source, dtype, rows, dense_keys, dense_rows, buckets: 0 };
        let word_count = entry.sections()[1].1 as usize;
        output.section(Items::WORDS, |push| {
            words[..word_count].iter().try_for_each(|it| push(&it.to_bytes()))
        })?;
        let hashing = entry.hashing(output.salt);
        entry.buckets = output.section(Items::BUCKETS, |push| {
            let mut buckets = BucketWriter::new(hashing, |bucket: &_| push(bucket));
            hashed.drain(|hash, slot| buckets.push(hash, bytemuck::pod_read_unaligned(slot)))?;
            buckets.finish()
        })?;
        Ok(entry)
    }

    fn report(&self, work: u64) -> Result<()> {
        (self.progress)(work);
        interrupt::check()
    }

    /// Gives `take` each row's key, its optimizer state, and the bytes of its key and cell.
    fn read(
        &self,
        table: &SourceTable,
        format: Format,
        mut take: impl FnMut(u64, &[f32], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (source, state_width) = (&table.description, table.description.state_width());
        let (mut keyed, mut scratch) = (vec![0; KEY_BYTES + format.bytes()], vec![0.0; format.width]);
        table.read(|SavedRows { keys, rows, state }| {
            check_fits(&source.name, format.dtype, [rows])?;
            for (at, (&key, row)) in keys.iter().zip(rows.chunks(format.width)).enumerate() {
                let (head, cell) = keyed.split_at_mut(KEY_BYTES);
                head.copy_from_slice(&key.to_le_bytes());
                match format.dtype == source.schema.settings.dtype {
                    true => format.reencode(row, cell, &mut scratch),
                    false => format.encode(row, cell, Rounding::Nearest),
                }
                take(key, &state[at * state_width..][..state_width], &keyed)?;
            }
            self.report(keys.len() as u64)
        })
    }
}

/// Takes the keys in the order of their rows.
struct Index<'a> {
    hashing: Hashing,
    /// Each hashed key's slot, by its hash.
    hashed: Sorter<'a>,
    words: Vec<Word>,
    /// The bound of the dense keys, and how many of them have rows.
    dense: (u64, u64),
    rows: u64,
}

impl Index<'_> {
    fn add(&mut self, key: u64) -> Result<()> {
        let (slot, (dense_keys, dense_rows)) = (self.rows, self.dense);
        self.rows += 1;
        if key >= dense_keys {
            return self.hashed.push(self.hashing.hash(key), &(slot - dense_rows).to_le_bytes());
        }
        let at = (key / KEYS_PER_WORD) as usize;
        self.words.resize(at + 1, Word::default());
        if self.words[at].slot(key).is_some() {
            bail!(Damaged, "a table has two rows for key {key}");
        }
        self.words[at].add(key, slot);
        Ok(())
    }
}
