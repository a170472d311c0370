//! `recore import`. Nothing lasts until the one checkpoint at the end, so a failure or a kill changes nothing.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::ProgressBar;
use recore_engine::{
    Backend, DType, Engine, Inherits, JsonObject, Keys, Label, Matrix, Mutation, Optimizer, Schema, Settings,
    TableHandle, Write, is_url,
};

use crate::inputs::{self, Input};
use crate::origin::Origin;
use crate::source::{self, Choice, Chunk, KeyType, Shape, Source};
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
    /// Files, directories of Parquet or Arrow files, or s3:// URLs. Without keys there is only one, and row i gets
    /// key i
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// An .npy file with a key for each row. Give it once for each FILE
    #[arg(long, value_name = "FILE")]
    keys: Vec<PathBuf>,
    /// The column or tensor that holds the rows, if several could. 'PREFIX*' takes a column for each value
    #[arg(long, visible_alias = "tensor", value_name = "NAME")]
    row_column: Option<String>,
    /// The column or tensor that holds their keys, if several could. Strings are hashed
    #[arg(long, visible_alias = "key-tensor", value_name = "NAME", conflicts_with = "keys")]
    key_column: Option<String>,
    /// What a text file's words are, if they look like numbers
    #[arg(long, value_name = "TYPE")]
    key_type: Option<KeyType>,
    /// Give row i the key i, whatever else the file holds
    #[arg(long, conflicts_with_all = ["keys", "key_column"])]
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

/// The files, and what they hold between them.
struct Files {
    inputs: Vec<Input>,
    /// None, or one for each input.
    keys: Vec<Input>,
    width: usize,
    dense_keys: u64,
    origin: Option<Origin>,
}

impl Import {
    pub fn run(self) -> Result<()> {
        let is_paired = self.keys.is_empty() || self.keys.len() == self.files.len();
        ensure!(is_paired, Usage("give --keys once for each FILE, in the same order"));
        ensure!(
            !is_url(&self.store.path),
            Usage("PATH is a directory; import into one, and `recore copy` that to S3 or onto servers")
        );
        let files = self.check_headers()?;
        let engine = {
            let _spinner = spinner("opening");
            self.store.open(true, None)?
        };
        let result = self.import(&engine, &files);
        engine.close(false)?;
        say(result?)
    }

    /// One file is open at a time, since there may be more of them than a process has descriptors.
    fn source(&self, input: &Input, keys_file: Option<&Input>) -> Result<Box<dyn Source>> {
        let (rows, keys) = (self.row_column.as_deref(), self.key_column.as_deref());
        let choice = Choice { rows, keys, keys_file, is_dense: self.dense, key_type: self.key_type };
        source::open(input, &choice).with_context(|| input.cannot_import())
    }

    /// Checks every header before the store is touched.
    fn check_headers(&self) -> Result<Files> {
        let (inputs, keys) = (inputs::resolve(&self.files)?, inputs::resolve(&self.keys)?);
        ensure!(
            keys.is_empty() || keys.len() == inputs.len(),
            Usage("--keys is for single files, not directories")
        );
        let mut first = None::<Shape>;
        for (at, input) in inputs.iter().enumerate() {
            let (shape, cannot) = (self.source(input, keys.get(at))?.shape(), input.cannot_import());
            ensure!(
                shape.has_keys || inputs.len() == 1,
                "{cannot}: it has no keys, which each of several files needs"
            );
            if let Some((own, wanted)) =
                shape.columns.as_ref().zip(first.as_ref().and_then(|it| it.columns.as_ref()))
            {
                ensure!(
                    own == wanted,
                    "{cannot}: it has {own}, and the first file has {wanted}; import them one by one, with --append"
                );
            }
            match (shape.width, first.as_ref().and_then(|it| it.width)) {
                (Some(own), Some(width)) if own != width => {
                    bail!("{cannot}: its rows have width {own}, and the first file's have {width}")
                }
                (_, None) => first = Some(shape),
                _ => {}
            }
        }
        let Some(Shape { width: Some(width), rows, has_keys, origin, guess, .. }) = first else {
            bail!("{}: it has no rows, and so no width", inputs[0].cannot_import())
        };
        guess.map(say).transpose()?;
        let dense_keys = origin.map_or(0, |it| it.dense_keys).max(rows.filter(|_| !has_keys).unwrap_or(0));
        Ok(Files { inputs, keys, width: width as usize, dense_keys, origin })
    }

    /// Returns the line that tells of its success.
    fn import(&self, engine: &Engine, files: &Files) -> Result<String> {
        // A trainer keeps its place in the data there.
        let metadata = engine.checkpoints()?.current()?.and_then(|head| head.label.metadata);
        let (table, mut imported) = (self.prepare(engine, files)?, 0);
        let bar = progress("importing", files.inputs.iter().map(Input::size).sum());
        for (at, input) in files.inputs.iter().enumerate() {
            let mut source = self.source(input, files.keys.get(at))?;
            imported += self
                .write(engine, &table, &mut *source, input.size(), &bar)
                .with_context(|| input.cannot_import())?;
        }
        drop(bar);
        let (_spinner, rows) = (spinner("saving"), engine.table_stats(&table)?.rows);
        let mut id = 0;
        engine.checkpoints()?.take(Label { name: None, metadata }, &mut |new| id = new.id)?;
        let (imported, name) = (count(imported, "row"), &self.table);
        Ok(format!("Imported {imported}. Table {name:?} has {rows} in checkpoint {id}."))
    }

    /// The table to write to.
    fn prepare(&self, engine: &Engine, files: &Files) -> Result<Arc<TableHandle>> {
        let (name, &Files { width, origin, dense_keys, .. }) = (&self.table, files);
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

    /// Returns how many rows it had. The bar moves on by the file's `size`.
    fn write(
        &self,
        engine: &Engine,
        table: &Arc<TableHandle>,
        source: &mut dyn Source,
        size: u64,
        bar: &ProgressBar,
    ) -> Result<u64> {
        let (width, state_width) = (table.width(), table.state_width());
        let takes_state = takes_state(table, &source.shape(), bar)?;
        let chunk_bytes = (CHUNK_BYTES as u64).min(self.store.memory / BUDGET_SHARE) as usize;
        let (at_once, start, mut count) =
            ((chunk_bytes / (8 + 4 * (width + state_width))).max(1), bar.position(), 0);
        source.read(at_once, takes_state, &mut |Chunk { keys, rows, state, done }| {
            let rows = Matrix::new("rows", &rows, None, (keys.len(), width))?;
            let state = takes_state.then(|| Matrix::new("state", &state, None, (keys.len(), state_width)));
            let write = Write::new(table.clone(), Keys::new(&keys, None, None)?, rows, state.transpose()?)?;
            engine.apply(Mutation::Write(vec![write]))?;
            count += keys.len() as u64;
            bar.set_position(start + (done * size as f64) as u64);
            Ok(())
        })?;
        Ok(count)
    }
}

/// State means something only to the kind of optimizer that made it, even where another's has its width.
fn takes_state(table: &TableHandle, source: &Shape, bar: &ProgressBar) -> Result<bool> {
    let (settings, has, needed) = (table.settings(), source.state_width, table.state_width() as u64);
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
