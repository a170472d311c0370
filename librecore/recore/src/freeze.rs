//! Writing a frozen file, from an open store or from wherever one is.

use recore_common::{Result, error, require};
use recore_engine::{Backend, CheckpointInfo, CheckpointReader, DType, Exec, JsonObject, Options};
use recore_frozen::{Freezer, FrozenStore, RowSource};
use serde::{Deserialize, Serialize};

use crate::location::{self, Location};
use crate::process::registry::workers;
use crate::store::Store;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FreezeOptions {
    path: String,
    tables: Option<Vec<String>>,
    dtype: Option<DType>,
    checkpoint: Option<String>,
}

#[derive(Serialize)]
pub struct Frozen {
    rows: u64,
    checkpoint: Option<CheckpointInfo>,
}

impl FreezeOptions {
    fn write(&self, source: RowSource) -> Result<Frozen> {
        require!(!self.path.is_empty(), "the path to freeze to is empty");
        let freezer = Freezer::new(source, self.tables.clone(), self.dtype)?;
        Ok(Frozen { rows: location::write_frozen(&freezer, &self.path)?, checkpoint: source.checkpoint() })
    }

    fn write_from(&self, store: &dyn Backend) -> Result<Frozen> {
        match &self.checkpoint {
            Some(which) => self.write(RowSource::Checkpoint(&store.checkpoints()?.open(Some(which))?)),
            None => self.write(RowSource::Store(store)),
        }
    }
}

pub fn freeze_store(store: &Store, options: &FreezeOptions) -> Result<Frozen> {
    if options.checkpoint.is_some() {
        store.drained()?;
    }
    options.write_from(store.enter()?)
}

/// As `recore_freeze` describes.
pub fn freeze(mut options: JsonObject) -> Result<Frozen> {
    let source = Location::of(options.remove("source").unwrap_or_default())?;
    let options: FreezeOptions = serde_json::from_value(options.into())
        .map_err(|cause| error!(InvalidArgument, "bad options: {cause}"))?;
    let workers = workers(Options::default().threads())?;
    let path = match source {
        Location::Path(path) => path,
        #[cfg(feature = "servers")]
        Location::Servers(list) => {
            let client =
                recore_cluster::Client::attach(JsonObject::from_iter([("servers".into(), list)]), workers)?;
            return options.write_from(&client);
        }
        #[cfg(not(feature = "servers"))]
        Location::Servers(_) => return Err(location::missing_feature("servers")),
    };
    if let Some(contents) = location::frozen_file(&path)? {
        return options.write_from(&FrozenStore::open(contents, Exec::new(workers)?)?);
    }
    let reader = CheckpointReader::open_whole(location::disk(path.as_ref())?, options.checkpoint.as_deref())?;
    options.write(RowSource::Checkpoint(&reader))
}
