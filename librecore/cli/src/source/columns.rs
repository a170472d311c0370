//! Rows from the columns of a Parquet or an Arrow file. Errors count rows from 0.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use arrow_array::cast::AsArray;
use arrow_array::types::{Float16Type, Float32Type, Float64Type};
use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType, Field};
use recore_arrow::{KEY, ROW, STATE, is_text, write_keys};

use super::chunks::{Choice, Chunk, Shape, Source, is_named_as_ids};
use super::range_index::RangeIndex;
use crate::formats::batches::BatchFile;
use crate::inputs::Input;
use crate::origin::Origin;

const LISTED_COLUMNS: usize = 20;

pub struct Columns {
    file: BatchFile,
    /// Positions in the file's schema, after which comes `index`. Without a column of keys, row i has key i.
    keys: Option<usize>,
    /// If it gives the keys.
    index: Option<RangeIndex>,
    /// One of lists, or else one of floats for each value.
    rows: Vec<usize>,
    state: Option<usize>,
    width: Option<usize>,
    state_width: usize,
    origin: Option<Origin>,
    is_guess: bool,
}

fn is_list_of_floats(kind: &DataType) -> bool {
    use DataType::*;
    matches!(kind, List(item) | LargeList(item) | FixedSizeList(item, _) if item.data_type().is_floating())
}

fn is_of_ids(kind: &DataType) -> bool {
    kind.is_integer()
        || is_text(kind)
        || matches!(kind, DataType::Dictionary(_, values) if values.is_integer())
}

/// Finds the columns that a name or a type calls for.
struct Chooser<'a>(Vec<&'a Field>);

impl Chooser<'_> {
    fn all(&self, is_wanted: impl Fn(&Field) -> bool) -> Vec<usize> {
        (0..self.0.len()).filter(|&at| is_wanted(self.0[at])).collect()
    }

    fn describe(&self) -> String {
        let described =
            self.0.iter().take(LISTED_COLUMNS).map(|it| format!("{:?} {}", it.name(), it.data_type()));
        let more = self
            .0
            .len()
            .checked_sub(LISTED_COLUMNS + 1)
            .map_or(String::new(), |it| format!(" and {} more", it + 1));
        format!("it has {}{more}", Vec::from_iter(described).join(", "))
    }

    fn named(&self, name: &str, fits: fn(&DataType) -> bool, what: &str) -> Result<usize> {
        match self.all(|it| it.name() == name)[..] {
            [at] if fits(self.0[at].data_type()) => Ok(at),
            [at] => bail!("column {name:?} is {}, and must be {what}", self.0[at].data_type()),
            [] => bail!("it has no column {name:?}; {}", self.describe()),
            _ => bail!("it has several columns named {name:?}"),
        }
    }

    fn rows(&self, name: Option<&str>, keys: Option<&str>) -> Result<Vec<usize>> {
        let found = match name.map(|name| (name, name.strip_suffix('*'))) {
            Some((_, Some(prefix))) => {
                let is_number = |kind: &DataType| kind.is_numeric() || kind.is_null();
                let found = self.all(|it| {
                    it.name().starts_with(prefix) && is_number(it.data_type()) && keys != Some(it.name())
                });
                for &at in &found {
                    self.named(self.0[at].name(), DataType::is_floating, "floats; cast it")?;
                }
                found
            }
            Some((name, None)) => vec![self.named(name, is_list_of_floats, "lists of floats")?],
            None => self.all(|it| is_list_of_floats(it.data_type())),
        };
        ensure!(
            !self.all(|it| it.data_type().is_floating() || is_list_of_floats(it.data_type())).is_empty(),
            "no column has floats or lists of floats, so cast the rows to those; {}",
            self.describe()
        );
        ensure!(
            found.len() == 1 || found.len() > 1 && name.is_some(),
            "choose a column of lists of floats with --row-column, or columns of floats with --row-column 'PREFIX*'; {}",
            self.describe()
        );
        Ok(found)
    }

    fn keys(&self, name: Option<&str>, rows: &[usize], input: &Input) -> Result<usize> {
        // The real ids may be floats or a partition. Then the only column that fits is not meant.
        let is_meant = |only: usize| {
            let others = (0..self.0.len()).filter(|&at| at != only && rows.binary_search(&at).is_err());
            let others =
                Vec::from_iter(others.map(|at| self.0[at].name().as_str()).chain(input.partitions()));
            others.is_empty()
                || is_named_as_ids(self.0[only].name()) && !others.into_iter().any(is_named_as_ids)
        };
        match (name, &self.all(|it| is_of_ids(it.data_type()))[..]) {
            (Some(name), _)
                if self.all(|it| it.name() == name).is_empty() && input.partitions().any(|it| it == name) =>
            {
                bail!("{name:?} is only in the names of its directories; write it as a column too")
            }
            (Some(name), _) => self.named(name, is_of_ids, "integers or strings"),
            (None, &[only]) if is_meant(only) => Ok(only),
            _ => bail!(
                "choose a column of integers or strings with --key-column, or pass --dense to give row i the key i; {}",
                self.describe()
            ),
        }
    }
}

impl Columns {
    pub fn open(file: BatchFile, input: &Input, choice: &Choice) -> Result<Self> {
        ensure!(
            choice.keys_file.is_none(),
            "--keys is for a matrix; choose this file's keys with --key-column"
        );
        let (fields, index) = (file.schema.fields(), RangeIndex::of(&file.schema));
        let chooser =
            Chooser(fields.iter().map(AsRef::as_ref).chain(index.as_ref().map(|it| &it.field)).collect());
        let has = |name: &str| !chooser.all(|it| it.name() == name).is_empty();
        let is_ours = has(KEY) && has(ROW) && choice.rows.is_none_or(|name| name == ROW);
        let rows = chooser.rows(choice.rows.or(is_ours.then_some(ROW)), choice.keys)?;
        let keys = (!choice.is_dense)
            .then(|| chooser.keys(choice.keys.or(is_ours.then_some(KEY)), &rows, input))
            .transpose()?;
        let state = (is_ours && has(STATE))
            .then(|| chooser.named(STATE, is_list_of_floats, "lists of floats"))
            .transpose()?;
        let metadata =
            file.schema.metadata().iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let origin = if is_ours { Origin::read(&metadata)? } else { None };
        let width = match is_list_of_floats(file.schema.field(rows[0]).data_type()) {
            true => width_of(&file, rows[0])?,
            false => Some(rows.len()),
        };
        let state_width = state.map(|at| width_of(&file, at)).transpose()?.flatten().unwrap_or(0);
        let is_guess = !is_ours && keys.is_some() && choice.keys.is_none();
        let index = index.filter(|_| keys == Some(fields.len()));
        Ok(Self { file, keys, index, rows, state, width, state_width, origin, is_guess })
    }

    fn field(&self, column: usize) -> &Field {
        let index = self.index.as_ref().filter(|_| self.keys == Some(column));
        index.map_or_else(|| self.file.schema.field(column), |it| &it.field)
    }

    fn name(&self, column: usize) -> &str {
        self.field(column).name()
    }

    fn stored_keys(&self) -> Option<usize> {
        self.keys.filter(|_| self.index.is_none())
    }

    /// `chosen` are the batch's columns, and `first` is the number of its first row.
    fn chunk(&self, batch: &RecordBatch, chosen: &[usize], first: u64, done: f64) -> Result<Chunk> {
        let column = |at: usize| chosen.binary_search(&at).ok().map(|place| batch.column(place));
        let within = |at: usize| move || format!("column {:?}", self.name(at));
        let mut keys = Vec::from_iter(first..first + batch.num_rows() as u64);
        if let Some(index) = &self.index {
            keys.iter_mut().for_each(|row| *row = index.key(*row));
        }
        if let Some(at) = self.stored_keys() {
            write_keys(column(at).expect("it was chosen"), first, &mut keys).with_context(within(at))?;
        }
        let values = |at: usize, width: usize| {
            column(at).map_or(Ok(Vec::new()), |it| values_of(it, first, width)).with_context(within(at))
        };
        let width = self.width.context("it has changed since the import began")?;
        let rows = match self.rows[..] {
            [at] => values(at, width)?,
            _ => {
                let columns = self.rows.iter().map(|&at| values(at, 1)).collect::<Result<Vec<_>>>()?;
                (0..keys.len()).flat_map(|row| columns.iter().map(move |column| column[row])).collect()
            }
        };
        let state = self.state.map_or(Ok(Vec::new()), |at| values(at, self.state_width))?;
        Ok(Chunk { keys, rows, state, done })
    }
}

impl Source for Columns {
    fn shape(&self) -> Shape {
        let guess =
            self.keys.filter(|_| self.is_guess).map(|at| format!("The keys are column {:?}.", self.name(at)));
        let columns = self.keys.map(|at| {
            let kind = if is_text(self.field(at).data_type()) { "strings" } else { "integers" };
            let rows = Vec::from_iter(self.rows.iter().map(|&at| self.name(at)));
            format!("{kind} in {:?} and rows in {rows:?}", self.name(at))
        });
        Shape {
            width: self.width.map(|it| it as u64),
            rows: self.file.rows,
            state_width: self.state_width as u64,
            has_keys: self.keys.is_some(),
            origin: self.origin,
            guess,
            columns,
        }
    }

    fn read(
        &mut self,
        at_once: usize,
        with_state: bool,
        take: &mut dyn FnMut(Chunk) -> Result<()>,
    ) -> Result<()> {
        let mut chosen = Vec::from_iter(
            self.rows.iter().copied().chain(self.stored_keys()).chain(self.state.filter(|_| with_state)),
        );
        chosen.sort_unstable();
        let mut first = 0;
        for batch in self.file.read(&chosen, at_once)? {
            let (batch, done) = batch?;
            for start in (0..batch.num_rows()).step_by(at_once) {
                let part = batch.slice(start, at_once.min(batch.num_rows() - start));
                take(self.chunk(&part, &chosen, first, done)?)?;
                first += part.num_rows() as u64;
            }
        }
        ensure!(
            self.index.as_ref().is_none_or(|it| it.len == first),
            "its pandas index does not fit its {first} rows; write it again with index=True"
        );
        Ok(())
    }
}

/// That of a column of lists: as its type has it, or else that of its first row.
fn width_of(file: &BatchFile, column: usize) -> Result<Option<usize>> {
    let field = file.schema.field(column);
    if let &DataType::FixedSizeList(_, width) = field.data_type() {
        return Ok(Some(width.max(0) as usize));
    }
    for batch in file.read(&[column], 1)? {
        if let Some(lists) = batch?.0.columns().first().filter(|it| !it.is_empty()) {
            ensure!(lists.is_valid(0), "column {:?}: row 0 is null", field.name());
            return Ok(Some(place_of(lists, 0).1.len()));
        }
    }
    Ok(None)
}

/// All the column's floats, and which of them are that row's.
fn place_of(column: &dyn Array, row: usize) -> (&dyn Array, Range<usize>) {
    if let Some(lists) = column.as_list_opt::<i32>() {
        (lists.values(), lists.offsets()[row] as usize..lists.offsets()[row + 1] as usize)
    } else if let Some(lists) = column.as_list_opt::<i64>() {
        (lists.values(), lists.offsets()[row] as usize..lists.offsets()[row + 1] as usize)
    } else if let Some(lists) = column.as_fixed_size_list_opt() {
        let width = lists.value_length() as usize;
        (lists.values(), row * width..(row + 1) * width)
    } else {
        (column, row..row + 1)
    }
}

/// The floats of every row, each of which must have `width` of them.
fn values_of(column: &dyn Array, first: u64, width: usize) -> Result<Vec<f32>> {
    for (at, row) in (0..column.len()).zip(first..) {
        ensure!(column.is_valid(at), "row {row} is null");
        let count = place_of(column, at).1.len();
        ensure!(count == width, "row {row} has {count} values, and row 0 has {width}");
    }
    let (all, Range { start, .. }) = place_of(column, 0);
    let (values, row_of) = (all.slice(start, column.len() * width), |at: usize| first + (at / width) as u64);
    if let Some(at) = values.nulls().and_then(|it| it.iter().position(|is_valid| !is_valid)) {
        bail!("row {} has a null among its values", row_of(at));
    }
    Ok(match values.data_type() {
        DataType::Float16 => {
            values.as_primitive::<Float16Type>().values().iter().map(|it| it.to_f32()).collect()
        }
        DataType::Float32 => values.as_primitive::<Float32Type>().values().to_vec(),
        _ => {
            let values = values.as_primitive::<Float64Type>().values();
            if let Some(at) = values.iter().position(|&it| it.is_finite() && (it as f32).is_infinite()) {
                bail!("row {} has {:e}, which is too large for float32", row_of(at), values[at]);
            }
            values.iter().map(|&it| it as f32).collect()
        }
    })
}
