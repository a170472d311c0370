//! The keys, rows and optimizer state that one file gives an import.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use recore_engine::{Description, Inherits, MAX_WIDTH, Settings};

use crate::formats::safetensors::Tensors;
use crate::formats::{self, Array, Header};

/// The tensors that `export` writes.
pub const KEYS: &str = "keys";
pub const ROWS: &str = "rows";
pub const STATE: &str = "optimizer_state";

/// What other programs call them, after a prefix.
const KEY_NAMES: [&str; 4] = [KEYS, "key", "ids", "id"];

const SETTINGS: &str = "recore.settings";
const STEPS: &str = "recore.steps";
const LR: &str = "recore.lr";
const INHERITS: &str = "recore.inherits";
const DENSE_KEYS: &str = "recore.dense_keys";

const CHOICE: &str = "name the keys with --key-tensor, or pass --dense to give row i the key i";

const MAX_SETTINGS_BYTES: u64 = 64 << 10;

/// What a file says of the table that it came from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub settings: Settings,
    pub steps: u64,
    /// The base rate, which may differ from the optimizer's.
    pub lr: Option<f64>,
    pub inherits: Inherits,
    pub dense_keys: u64,
}

impl Origin {
    pub fn metadata(table: &Description) -> Result<HashMap<String, String>> {
        let settings = serde_json::to_string(&table.schema.settings)?;
        let entries = [
            (SETTINGS, settings),
            (STEPS, table.optimizer_steps().to_string()),
            (LR, table.schema.lr.to_string()),
            (INHERITS, serde_json::to_string(&table.schema.inherits)?),
            (DENSE_KEYS, table.schema.dense_keys.to_string()),
        ];
        Ok(entries.map(|(key, value)| (key.into(), value)).into())
    }

    fn read(tensors: &Tensors) -> Result<Option<Self>> {
        fn field<T: serde::de::DeserializeOwned>(tensors: &Tensors, key: &str) -> Result<T> {
            let json = tensors.metadata(key).with_context(|| format!("its metadata lacks {key}"))?;
            serde_json::from_str(json)
                .with_context(|| format!("its {key} is damaged, or from a later release"))
        }
        if tensors.metadata(SETTINGS).is_none() {
            return Ok(None);
        }
        let settings = field(tensors, SETTINGS)?;
        let inherits =
            tensors.metadata(INHERITS).map_or(Ok(Inherits::default()), |_| field(tensors, INHERITS))?;
        let dense_keys = tensors.metadata(DENSE_KEYS).map_or(Ok(0), |_| field(tensors, DENSE_KEYS))?;
        Ok(Some(Self {
            settings,
            steps: field(tensors, STEPS)?,
            lr: field(tensors, LR)?,
            inherits,
            dense_keys,
        }))
    }

    /// A `state_dict` holds only tensors: the bytes of the settings' JSON, and one integer.
    fn from_tensors(file: &File, settings: &Array, steps: &Array) -> Result<Self> {
        let (&[length @ 0..=MAX_SETTINGS_BYTES], []) = (&settings.shape[..], &steps.shape[..]) else {
            bail!("its settings or steps have the wrong shape")
        };
        let json: Vec<u8> = settings.integers(file, 0..length)?.into_iter().map(|it| it as u8).collect();
        let settings =
            serde_json::from_slice(&json).context("its settings are damaged, or from a later release")?;
        let steps = steps.integers(file, 0..1)?[0];
        Ok(Self { settings, steps, lr: None, inherits: Inherits::default(), dense_keys: 0 })
    }
}

/// Where the keys of a file's rows are.
#[derive(Clone, Copy)]
pub enum KeysFrom<'a> {
    Tensor(&'a str),
    Npy(&'a Path),
    /// Row i has key i.
    Position,
}

/// An open file whose arrays agree in shape.
pub struct Source {
    file: File,
    rows: Array,
    state: Option<Array>,
    /// Without them, row i has key i.
    keys: Option<(File, Array)>,
    pub row_count: u64,
    pub width: usize,
    pub origin: Option<Origin>,
}

impl Source {
    /// Without `keys`, it finds any that the file has.
    pub fn open(path: &Path, tensor: Option<&str>, keys: Option<KeysFrom>) -> Result<Self> {
        let cannot = |path: &Path| format!("cannot import {}", path.display());
        let mut source = Self::open_rows(path, tensor, keys).with_context(|| cannot(path))?;
        if let Some(KeysFrom::Npy(path)) = keys {
            source.keys = Some(open_keys(path, source.row_count).with_context(|| cannot(path))?);
        }
        Ok(source)
    }

    fn open_rows(path: &Path, tensor: Option<&str>, keys: Option<KeysFrom>) -> Result<Self> {
        let (file, header) = formats::open(path)?;
        let (rows, keys, state, origin) = match header {
            Header::Npy(_) if tensor.is_some() || matches!(keys, Some(KeysFrom::Tensor(_))) => {
                bail!("--tensor and --key-tensor are for safetensors, and it is an .npy file")
            }
            Header::Npy(rows) => (rows, None, None, None),
            Header::Safetensors(tensors) => {
                let name = tensor.map_or_else(|| only_choice(&tensors), |name| Ok(name.into()))?;
                // A module's `state_dict` has the same names as an export, after a prefix.
                let prefix = name.strip_suffix(ROWS).filter(|it| it.is_empty() || it.ends_with('.'));
                let beside = |field: &str| {
                    let name = prefix.map(|prefix| format!("{prefix}{field}")).filter(|it| tensors.has(it));
                    name.map(|name| tensors.array(&name)).transpose()
                };
                let origin = match beside("settings")?.zip(beside("steps")?) {
                    Some((settings, steps)) => Some(Origin::from_tensors(&file, &settings, &steps)?),
                    None => Origin::read(&tensors)?,
                };
                let rows = tensors.array(&name)?;
                let keys = match keys {
                    None => find_keys(&tensors, &name, rows.as_matrix("rows")?.0)?,
                    Some(KeysFrom::Tensor(name)) => Some(tensors.array(name)?),
                    Some(KeysFrom::Npy(_) | KeysFrom::Position) => None,
                };
                (rows, keys, beside(STATE)?, origin)
            }
        };
        let (row_count, width) = rows.as_matrix("rows")?;
        ensure!(
            (1..=MAX_WIDTH as u64).contains(&width),
            "its rows have width {width}, and a table's is from 1 to {MAX_WIDTH}"
        );
        if let Some(state) = &state {
            let (count, _) = state.as_matrix(STATE)?;
            ensure!(count == row_count, "it has {row_count} rows, but optimizer state for {count}");
        }
        keys.as_ref().map_or(Ok(()), |keys| keys.check_keys(row_count))?;
        let keys = keys.map(|keys| file.try_clone().map(|file| (file, keys))).transpose()?;
        Ok(Self { file, rows, state, keys, row_count, width: width as usize, origin })
    }

    pub fn has_keys(&self) -> bool {
        self.keys.is_some()
    }

    /// The floats of optimizer state that it has for a row.
    pub fn state_width(&self) -> u64 {
        self.state.as_ref().map_or(0, |state| state.shape[1])
    }

    pub fn keys(&self, range: Range<u64>) -> Result<Vec<u64>> {
        match &self.keys {
            Some((file, keys)) => keys.integers(file, range).context("cannot read its keys"),
            None => Ok(range.collect()),
        }
    }

    pub fn rows(&self, range: Range<u64>) -> Result<Vec<f32>> {
        self.rows.rows(&self.file, range)
    }

    pub fn state(&self, range: Range<u64>) -> Result<Vec<f32>> {
        self.state.as_ref().map_or(Ok(Vec::new()), |state| state.rows(&self.file, range))
    }
}

fn only_choice(tensors: &Tensors) -> Result<String> {
    match &tensors.names()[..] {
        _ if tensors.has(KEYS) && tensors.has(ROWS) => Ok(ROWS.into()),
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
    match names.iter().find(|it| tensors.array(it).is_ok_and(|array| array.could_be_keys(rows))) {
        Some(found) => bail!("{found:?} may be the keys of {name:?}; {CHOICE}"),
        None => Ok(None),
    }
}

fn open_keys(path: &Path, rows: u64) -> Result<(File, Array)> {
    let (file, Header::Npy(keys)) = formats::open(path)? else { bail!("--keys takes an .npy file") };
    keys.check_keys(rows)?;
    Ok((file, keys))
}
