//! `recore import`. Nothing lasts until the one checkpoint at the end, so a failure or a kill changes nothing.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use clap::Args;
use indicatif::ProgressBar;
use recore_engine::{
    Backend, DType, Engine, Inherits, JsonObject, Keys, Label, Matrix, Mutation, Optimizer, Schema, Settings,
    TableHandle, Write,
};

use crate::source::{KeysFrom, Origin, Source};
use crate::store::{CHUNK_BYTES, WriteArgs};
use crate::terminal::{Usage, count, progress, say, spinner, warn};

/// A chunk takes at most this share of the budget, so that it does not evict all the other rows.
const BUDGET_SHARE: u64 = 8;

#[derive(Args)]
pub struct Import {
    #[command(flatten)]
    store: WriteArgs,
    /// The table's name
    table: String,
    /// safetensors or .npy files. Without keys there is only one, and row i gets key i
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// An .npy file with a key for each row. Give it once for each FILE
    #[arg(long, value_name = "FILE")]
    keys: Vec<PathBuf>,
    /// The tensor that holds the rows, in a safetensors file with several
    #[arg(long, value_name = "NAME")]
    tensor: Option<String>,
    /// The tensor that holds their keys, if it is not called "keys" or "ids"
    #[arg(long, value_name = "NAME", conflicts_with = "keys")]
    key_tensor: Option<String>,
    /// Give row i the key i, whatever else the file holds
    #[arg(long, conflicts_with_all = ["keys", "key_tensor"])]
    dense: bool,
    /// How the table holds its values
    #[arg(long, value_parser = ["f32", "f16", "bf16", "int8"])]
    dtype: Option<String>,
    /// The table's settings, such as '{"optimizer": {"kind": "adagrad", "lr": 0.1}}'
    #[arg(long, value_name = "JSON", value_parser = settings_fields)]
    settings: Option<JsonObject>,
    /// If the table exists, write the rows into it
    #[arg(long, conflicts_with = "replace")]
    append: bool,
    /// If the table exists, drop it first
    #[arg(long)]
    replace: bool,
}

/// What the files hold between them.
struct Summary {
    width: usize,
    rows: u64,
    dense_keys: u64,
    origin: Option<Origin>,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let is_paired = self.keys.is_empty() || self.keys.len() == self.files.len();
        ensure!(is_paired, Usage("give --keys once for each FILE, in the same order"));
        let summary = self.check_headers()?;
        let engine = {
            let _spinner = spinner("opening");
            self.store.open(true, None)?
        };
        let result = self.import(&engine, &summary);
        engine.close(false)?;
        say(result?)
    }

    /// One file is open at a time, since there may be more of them than a process has descriptors.
    fn source(&self, at: usize) -> Result<Source> {
        let keys = match (self.keys.get(at), &self.key_tensor) {
            (Some(path), _) => Some(KeysFrom::Npy(path)),
            (_, Some(name)) => Some(KeysFrom::Tensor(name)),
            _ => self.dense.then_some(KeysFrom::Position),
        };
        Source::open(&self.files[at], self.tensor.as_deref(), keys)
    }

    /// Checks every header before the store is touched.
    fn check_headers(&self) -> Result<Summary> {
        let first @ Source { width, origin, row_count, .. } = self.source(0)?;
        let dense_keys =
            origin.map_or(0, |it| it.dense_keys).max(if first.has_keys() { 0 } else { row_count });
        drop(first);
        let mut rows = 0u64;
        for (at, path) in self.files.iter().enumerate() {
            let (source, path) = (self.source(at)?, path.display());
            ensure!(
                source.has_keys() || self.files.len() == 1,
                "cannot import {path}: it has no keys, which each of several files needs"
            );
            ensure!(
                source.width == width,
                "cannot import {path}: its rows have width {}, and the first file's have {width}",
                source.width
            );
            rows = rows.saturating_add(source.row_count);
        }
        Ok(Summary { width, rows, dense_keys, origin })
    }

    /// Returns the line that tells of its success.
    fn import(&self, engine: &Engine, summary: &Summary) -> Result<String> {
        // A trainer keeps its place in the data there.
        let metadata = engine.checkpoints()?.current()?.and_then(|head| head.label.metadata);
        let table = self.prepare(engine, summary)?;
        let bar = progress("importing", summary.rows);
        for (at, path) in self.files.iter().enumerate() {
            self.write(engine, &table, &self.source(at)?, &bar)
                .with_context(|| format!("cannot import {}", path.display()))?;
        }
        drop(bar);
        let (_spinner, rows) = (spinner("saving"), engine.table_stats(&table)?.rows);
        let mut id = 0;
        engine.checkpoints()?.take(Label { name: None, metadata }, &mut |new| id = new.id)?;
        let (imported, name) = (count(summary.rows, "row"), &self.table);
        Ok(format!("Imported {imported}. Table {name:?} has {rows} in checkpoint {id}."))
    }

    /// The table to write to.
    fn prepare(&self, engine: &Engine, summary: &Summary) -> Result<Arc<TableHandle>> {
        let (name, &Summary { width, origin, dense_keys, .. }) = (&self.table, summary);
        if let Some(table) = engine.tables().get(name).filter(|_| !self.replace) {
            ensure!(self.append, "table {name:?} already exists; pass --append or --replace");
            ensure!(table.width() == width, "table {name:?} has width {}, not {width}", table.width());
            return Ok(engine.create_table(name, width, self.over(table.settings())?.into(), true)?);
        }
        engine.apply(Mutation::DropTable(name))?;
        let settings = self.over(origin.map(|it| it.settings).unwrap_or_default())?;
        let mut schema = Schema::from(settings);
        schema.dense_keys = dense_keys;
        if !self.sets("optimizer") {
            let none_given = Inherits { optimizer: true, lr: true, init: false };
            schema.inherits = origin.map_or(none_given, |it| Inherits { init: false, ..it.inherits });
        }
        let table = engine.create_table(name, width, schema, false)?;
        if let Some(origin) = origin {
            // Before the rows, whose age under `ttl_steps` counts from the step that writes them.
            engine.apply(Mutation::SetSteps(&table, origin.steps))?;
            if settings.optimizer == origin.settings.optimizer && !self.sets("optimizer") {
                let lr = origin.lr.filter(|&lr| lr != schema.lr);
                lr.map(|lr| engine.apply(Mutation::SetRate(&table, lr))).transpose()?;
            }
        }
        Ok(table)
    }

    fn sets(&self, field: &str) -> bool {
        self.settings.as_ref().is_some_and(|fields| fields.contains_key(field))
    }

    /// `base`, with the fields that the flags give in place of its own.
    fn over(&self, base: Settings) -> Result<Settings> {
        let mut fields: JsonObject = serde_json::from_value(serde_json::to_value(base)?)?;
        fields.extend(self.settings.clone().unwrap_or_default());
        fields.extend(self.dtype.clone().map(|dtype| ("dtype".into(), dtype.into())));
        let mut settings: Settings = serde_json::from_value(fields.into())?;
        if settings.dtype == DType::Int8 && base.dtype != DType::Int8 && !self.sets("optimizer") {
            settings.optimizer = Optimizer::default();
        }
        Ok(settings)
    }

    fn write(
        &self,
        engine: &Engine,
        table: &Arc<TableHandle>,
        source: &Source,
        bar: &ProgressBar,
    ) -> Result<()> {
        let (width, state_width) = (table.width(), table.state_width());
        let takes_state = takes_state(table, source, bar)?;
        let chunk_bytes = (CHUNK_BYTES as u64).min(self.store.memory / BUDGET_SHARE);
        let chunk = (chunk_bytes / (8 + 4 * (width + state_width) as u64)).max(1);
        for start in (0..source.row_count).step_by(chunk as usize) {
            let range = start..source.row_count.min(start + chunk);
            let (keys, rows) = (source.keys(range.clone())?, source.rows(range.clone())?);
            let state = takes_state.then(|| source.state(range)).transpose()?;
            let rows = Matrix::new("rows", &rows, None, (keys.len(), width))?;
            let state = state.as_ref().map(|it| Matrix::new("state", it, None, (keys.len(), state_width)));
            let write = Write::new(table.clone(), Keys::new(&keys, None, None)?, rows, state.transpose()?)?;
            engine.apply(Mutation::Write(vec![write]))?;
            bar.inc(keys.len() as u64);
        }
        Ok(())
    }
}

/// State means something only to the kind of optimizer that made it, even where another's has its width.
fn takes_state(table: &TableHandle, source: &Source, bar: &ProgressBar) -> Result<bool> {
    let (settings, has, needed) = (table.settings(), source.state_width(), table.state_width() as u64);
    if has == 0 || settings.dtype == DType::Int8 {
        return Ok(false);
    }
    if source.origin.is_some_and(|origin| !origin.settings.optimizer.shares_state_with(&settings.optimizer)) {
        bar.suspend(|| warn("the file's optimizer state is left out: the table has another optimizer"));
        return Ok(false);
    }
    ensure!(
        has == needed,
        "its optimizer state has width {has}, but the table's optimizer needs {needed}; name the optimizer \
         with --settings"
    );
    Ok(true)
}

fn settings_fields(json: &str) -> serde_json::Result<JsonObject> {
    serde_json::from_str::<Settings>(json).and_then(|_| serde_json::from_str(json))
}
