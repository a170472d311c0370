//! Rows from a matrix, in a safetensors, .npy or .npz file.

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::chunks::{Choice, Chunk, Shape, Source, is_named_as_ids};
use crate::formats::{self, Array, ArrayFile, Header, Tensors, open_array};
use crate::inputs::Input;
use crate::origin::{KEYS, Origin, ROWS, STATE};

/// What other programs call the keys, after a prefix.
const KEY_NAMES: [&str; 6] = [KEYS, "key", "ids", "id", "words", "vocab"];

const CHOICE: &str = "name the keys with --key-tensor, or pass --dense to give row i the key i";

/// Arrays that agree in shape.
pub struct Arrays {
    file: File,
    rows: Array,
    state: Option<Array>,
    /// Without them, row i has key i.
    keys: Option<(File, Array)>,
    origin: Option<Origin>,
}

/// Their keys and rows, to be read in any order.
pub struct RowReader {
    pub shape: (u64, u64),
    rows: ArrayFile,
    keys: Option<ArrayFile>,
}

impl RowReader {
    pub fn read(&self, range: Range<u64>) -> Result<(Vec<u64>, Vec<f32>)> {
        let keys =
            self.keys.as_ref().map_or_else(|| Ok(range.clone().collect()), |it| it.keys(range.clone()));
        Ok((keys.context("cannot read its keys")?, self.rows.rows(range)?))
    }
}

impl Arrays {
    pub fn of_npy(file: File, rows: Array, choice: &Choice) -> Result<Self> {
        ensure!(
            choice.rows.is_none() && choice.keys.is_none(),
            "it is an .npy file, which has no named tensors or columns to choose from"
        );
        Self { file, rows, state: None, keys: None, origin: None }.checked(choice.keys_file)
    }

    pub fn of_tensors(file: File, tensors: &Tensors, choice: &Choice) -> Result<Self> {
        let name = choice.rows.map_or_else(|| only_choice(tensors, choice), |name| Ok(name.into()))?;
        // A module's `state_dict` has the same names as an export, after a prefix.
        let prefix = name.strip_suffix(ROWS).filter(|it| it.is_empty() || it.ends_with('.'));
        let beside = |field: &str| {
            let name = prefix.map(|prefix| format!("{prefix}{field}")).filter(|it| tensors.has(it));
            name.map(|name| tensors.array(&name)).transpose()
        };
        let origin = match beside("settings")?.zip(beside("steps")?) {
            Some((settings, steps)) => Some(Origin::from_tensors(&file, &settings, &steps)?),
            None => Origin::read(&tensors.metadata)?,
        };
        let rows = tensors.array(&name)?;
        let keys = match choice.keys {
            Some(name) => Some(tensors.array(name)?),
            None if choice.is_dense || choice.keys_file.is_some() => None,
            None => find_keys(tensors, &name, rows.as_matrix("rows")?.0)?,
        };
        let keys = keys.map(|keys| file.try_clone().map(|file| (file, keys))).transpose()?;
        Self { file, rows, state: beside(STATE)?, keys, origin }.checked(choice.keys_file)
    }

    pub fn reader(&self) -> Result<RowReader> {
        let keys = self.keys.as_ref().map(|(file, keys)| open_array(file, keys)).transpose()?;
        Ok(RowReader { shape: self.rows.as_matrix("rows")?, rows: open_array(&self.file, &self.rows)?, keys })
    }

    fn checked(mut self, keys_file: Option<&Input>) -> Result<Self> {
        let (rows, _) = self.rows.as_matrix("rows")?;
        if let Some(state) = &self.state {
            let (count, _) = state.as_matrix(STATE)?;
            ensure!(count == rows, "it has {rows} rows, but optimizer state for {count}");
        }
        self.keys.as_ref().map_or(Ok(()), |(_, keys)| keys.check_keys(rows))?;
        if let Some(input) = keys_file {
            self.keys = Some(open_keys(input, rows).with_context(|| format!("its keys, {}", input.name))?);
        }
        Ok(self)
    }
}

impl Source for Arrays {
    fn shape(&self) -> Shape {
        Shape {
            width: Some(self.rows.shape[1]),
            rows: Some(self.rows.shape[0]),
            state_width: self.state.as_ref().map_or(0, |state| state.shape[1]),
            has_keys: self.keys.is_some(),
            origin: self.origin,
            guess: None,
            columns: None,
        }
    }

    fn read(
        &mut self,
        at_once: usize,
        with_state: bool,
        take: &mut dyn FnMut(Chunk) -> Result<()>,
    ) -> Result<()> {
        let (reader, count) = (self.reader()?, self.rows.shape[0]);
        let state =
            self.state.as_ref().filter(|_| with_state).map(|it| open_array(&self.file, it)).transpose()?;
        for start in (0..count).step_by(at_once) {
            let range = start..count.min(start + at_once as u64);
            let (keys, rows) = reader.read(range.clone())?;
            take(Chunk {
                keys,
                rows,
                state: state.as_ref().map_or(Ok(Vec::new()), |it| it.rows(range.clone()))?,
                done: range.end as f64 / count as f64,
            })?;
        }
        Ok(())
    }
}

fn only_choice(tensors: &Tensors, choice: &Choice) -> Result<String> {
    let matrices = Vec::from_iter(tensors.arrays().filter(|it| it.1.as_matrix("rows").is_ok()));
    let has_keys = choice.keys.is_some() || KEY_NAMES.iter().any(|name| tensors.has(name));
    match &tensors.names()[..] {
        _ if tensors.has(KEYS) && tensors.has(ROWS) => Ok(ROWS.into()),
        _ if has_keys && matrices.len() == 1 => Ok(matrices[0].0.into()),
        [only] => Ok(only.clone()),
        [] => bail!("it has no tensors"),
        _ => bail!("choose a tensor with --tensor; it has {}", tensors.describe()),
    }
}

/// The keys of the tensor `name`. It is an error if they may be there under a name that does not say so.
fn find_keys(tensors: &Tensors, name: &str, rows: u64) -> Result<Option<Array>> {
    let names = tensors.names();
    // "user.item_values" has "user.item_keys", or else "user.keys". It never has another module's.
    let module = name.rfind(['.', '/']).map_or(0, |at| at + 1);
    let words = name[module..].rmatch_indices(['_', '-']).map(|(at, _)| module + at + 1);
    for prefix in words.chain([module]).map(|end| &name[..end]) {
        for wanted in KEY_NAMES.map(|word| format!("{prefix}{word}")) {
            if let Some(found) = names.iter().find(|it| it.eq_ignore_ascii_case(&wanted) && *it != name) {
                let keys = tensors.array(found)?;
                keys.check_keys(rows)
                    .with_context(|| format!("{found:?} does not fit {name:?}; {CHOICE}"))?;
                return Ok(Some(keys));
            }
        }
    }
    let may_be_keys = |name: &str, array: &Array| {
        array.could_be_keys(rows) || array.shape == [rows] && is_named_as_ids(name)
    };
    match tensors.arrays().find(|(name, array)| may_be_keys(name, array)) {
        Some((found, _)) => bail!("{found:?} may be the keys of {name:?}; {CHOICE}"),
        None => Ok(None),
    }
}

fn open_keys(input: &Input, rows: u64) -> Result<(File, Array)> {
    let (file, Header::Npy(keys)) = formats::open(&input.path)? else { bail!("--keys takes an .npy file") };
    keys.check_keys(rows)?;
    Ok((file, keys))
}
