//! A table's settings, as an export stores them for an import.

use std::collections::HashMap;
use std::fs::File;

use anyhow::{Context, Result, bail};
use recore_engine::{Description, Inherits, Settings};

use crate::formats::{Array, open_array};

/// The tensors that `export` writes.
pub const KEYS: &str = "keys";
pub const ROWS: &str = "rows";
pub const STATE: &str = "optimizer_state";

type Metadata = HashMap<String, String>;

const SETTINGS: &str = "recore.settings";
const STEPS: &str = "recore.steps";
const LR: &str = "recore.lr";
const INHERITS: &str = "recore.inherits";
const DENSE_KEYS: &str = "recore.dense_keys";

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
    pub fn metadata(table: &Description) -> Result<Metadata> {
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

    pub fn read(metadata: &Metadata) -> Result<Option<Self>> {
        fn field<T: serde::de::DeserializeOwned>(metadata: &Metadata, key: &str) -> Result<T> {
            let json = metadata.get(key).with_context(|| format!("its metadata lacks {key}"))?;
            serde_json::from_str(json)
                .with_context(|| format!("its {key} is damaged, or from a later release"))
        }
        if !metadata.contains_key(SETTINGS) {
            return Ok(None);
        }
        let settings = field(metadata, SETTINGS)?;
        let inherits =
            metadata.get(INHERITS).map_or(Ok(Inherits::default()), |_| field(metadata, INHERITS))?;
        let dense_keys = metadata.get(DENSE_KEYS).map_or(Ok(0), |_| field(metadata, DENSE_KEYS))?;
        Ok(Some(Self {
            settings,
            steps: field(metadata, STEPS)?,
            lr: field(metadata, LR)?,
            inherits,
            dense_keys,
        }))
    }

    /// A `state_dict` holds only tensors: the bytes of the settings' JSON, and one integer.
    pub fn from_tensors(file: &File, settings: &Array, steps: &Array) -> Result<Self> {
        let (&[length @ 0..=MAX_SETTINGS_BYTES], []) = (&settings.shape[..], &steps.shape[..]) else {
            bail!("its settings or steps have the wrong shape")
        };
        let json: Vec<u8> =
            open_array(file, settings)?.integers(0..length)?.into_iter().map(|it| it as u8).collect();
        let settings =
            serde_json::from_slice(&json).context("its settings are damaged, or from a later release")?;
        let steps = open_array(file, steps)?.integers(0..1)?[0];
        Ok(Self { settings, steps, lr: None, inherits: Inherits::default(), dense_keys: 0 })
    }
}
