//! The client: a store's calls, as far as RecStore's protocol can make them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, RwLock};

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use recore_common::{Error, Result, Status, Workers, bail, error, require};
use recore_engine::{
    Applied, Backend, ChangePosition, Changes, Checkpoints, Cursor, Description, Exec, JsonObject, Lookup,
    Mutation, Optimizer, PARTITIONS, Settings, Step, TableHandle, TableMap, TableStats, Write, use_pending,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::channel::{ChannelOptions, Protocol};
use super::local::GetStore;
use super::remote::Remote;
use super::row_store::{RowStore, cannot};
use super::rows;
use super::sharding::Sharding;
use super::target::Target;
use crate::config::PsType;
use crate::protocol::extension::{ExtRequest, METADATA_WIDTH};
use crate::protocol::placement::Hash;
use crate::reports::{Operation, start_reports, timed};

/// The operators' view of the metadata. A write leaves a value that is already there.
const METADATA: &str = "notes";

/// What RecStore's reports call a client.
const SIDE: &str = "op";

fn without_rate(optimizer: Optimizer) -> Value {
    let mut fields = json!(optimizer);
    fields["lr"].take();
    fields
}

/// A store in RecStore's terms.
pub struct Client {
    views: TableMap,
    exec: Exec,
    row_store: RwLock<Arc<dyn RowStore>>,
    /// Only the process's own has one, which is for RecStore's operators. That has any number of views: "WIDTH/NAME",
    /// and the metadata. Any other has one view, since a user would expect two tables to have their own keys.
    target: Option<Mutex<Target>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    transport: Protocol,
    servers: Vec<String>,
    hash: Option<Hash>,
    timeout: Option<f64>,
    token: Option<String>,
    token_file: Option<PathBuf>,
}

impl Client {
    /// As `recore_store_connect` describes, for the transports "grpc" and "brpc".
    pub fn connect(mut options: JsonObject, workers: Arc<Workers>) -> Result<Self> {
        let defaults = json!({"wire": "f32", "recover": false, "gradient_scale": 1.0});
        options.retain(|name, value| !value.is_null() && *value != defaults[name]);
        let Options { transport, servers, hash, timeout, token, token_file } =
            serde_json::from_value(options.into())
                .map_err(|cause| error!(InvalidArgument, "bad options for RecStore's protocol: {cause}"))?;
        let count = servers.len();
        require!((1..=PARTITIONS).contains(&count), "a store has 1 to {PARTITIONS} servers, not {count}");
        require!(token.is_none() || token_file.is_none(), "give token or token_file, not both");
        let sharding = Sharding::new(servers, hash.unwrap_or_default());
        let remote = Remote::new(
            sharding,
            ChannelOptions::new(transport, timeout, token)?.with_token_file(token_file)?,
        );
        remote.optimizer()?;
        Self::new(Arc::new(remote), workers, None)
    }

    /// On the servers of `recstore_config.json`, or with no such file, in the store that `get_store` gives.
    pub fn for_operators(get_store: GetStore, workers: Arc<Workers>) -> Result<Self> {
        let target = Target::configured(get_store)?;
        Self::new(target.open()?, workers, Some(target))
    }

    fn new(row_store: Arc<dyn RowStore>, workers: Arc<Workers>, target: Option<Target>) -> Result<Self> {
        start_reports(None)?;
        let (views, exec) = (TableMap::default(), Exec::new(workers)?);
        Ok(Self { views, exec, row_store: row_store.into(), target: target.map(Mutex::new) })
    }

    fn is_for_operators(&self) -> bool {
        self.target.is_some()
    }

    fn target(&self) -> MutexGuard<'_, Target> {
        self.target.as_ref().expect("it is the operators' store").lock().unwrap()
    }

    /// The views go, since other servers may have another optimizer.
    fn retarget(&self, change: impl FnOnce(&Target) -> Result<Target>) -> Result<()> {
        let mut target = self.target();
        let new = change(&target)?;
        (*self.row_store.write().unwrap(), *target) = (new.open()?, new);
        self.views.all().iter().for_each(|view| _ = self.views.remove(view.name()));
        Ok(())
    }

    /// As `recore_recstore_set_server` describes.
    pub fn set_server(&self, host: &str, port: Option<u16>) -> Result<()> {
        self.retarget(|old| old.at(host, port))
    }

    /// As `recore_recstore_set_backend` describes.
    pub fn set_ps_type(&self, ps_type: PsType) -> Result<()> {
        if ps_type == self.ps_type() { Ok(()) } else { self.retarget(|old| Ok(old.by(ps_type))) }
    }

    /// That of the operators' store.
    pub fn ps_type(&self) -> PsType {
        self.target().ps_type
    }

    /// Whether the rows are on RecStore's servers, or ours in their place.
    pub fn has_servers(&self) -> bool {
        self.row_store().has_servers()
    }

    fn row_store(&self) -> Arc<dyn RowStore> {
        self.row_store.read().unwrap().clone()
    }

    /// The name that the view's updates go under.
    fn name_of<'a>(&self, view: &'a str) -> &'a str {
        view.split_once('/').filter(|_| self.is_for_operators()).map_or(view, |(_, name)| name)
    }

    fn is_metadata(&self, view: &TableHandle) -> bool {
        self.is_for_operators() && view.name() == METADATA
    }

    fn rows_by_width(&self) -> Result<BTreeMap<usize, u64>> {
        let mut total = BTreeMap::<usize, u64>::new();
        for (width, count) in self.row_store().info()?.into_iter().flat_map(|info| info.rows) {
            let sum = total.entry(width).or_default();
            *sum = sum.saturating_add(count);
        }
        Ok(total)
    }

    fn read_metadata(&self, Lookup { keys, mut out, .. }: Lookup) -> Result<()> {
        require!(keys.bags.is_none(), "notes cannot be pooled");
        keys.ids.iter().enumerate().try_for_each(|(at, &key)| {
            let value = self.row_store().metadata(ExtRequest::GetMetadata { key })?;
            cast_slice_mut(out.rows.row(at, METADATA_WIDTH)).copy_from_slice(&value.to_le_bytes());
            out.found.iter_mut().for_each(|found| found[at] = (value != 0).into());
            Ok(())
        })
    }

    fn write_metadata(&self, Write { keys, rows, .. }: &Write) -> Result<()> {
        keys.ids.iter().enumerate().try_for_each(|(at, &key)| {
            let value = pod_read_unaligned(bytemuck::cast_slice(rows.row(at, METADATA_WIDTH)));
            self.row_store().metadata(ExtRequest::InitMetadata { key, value }).map(drop)
        })
    }

    fn take_steps(&self, steps: Vec<Step>) -> Result<()> {
        let mut taken = Vec::new();
        for step in steps {
            step.table.check_alive()?;
            match step.table.accepts_step(step.is_finite(&self.exec)?)? {
                true => taken.push(step),
                false => step.table.skip_step(),
            }
        }
        taken.iter().enumerate().try_for_each(|(at, step)| {
            let result = timed(SIDE, Operation::Update, |_| {
                rows::step(&*self.row_store(), self.name_of(step.table.name()), step)
            });
            result.map_err(|cause| if at > 0 { cause.part_way() } else { cause })?;
            step.table.set_steps(step.table.steps() + 1)
        })
    }

    fn create_view(
        &self,
        name: &str,
        width: usize,
        settings: Settings,
        exist_ok: bool,
    ) -> Result<Arc<TableHandle>> {
        let view = match self.is_for_operators() {
            true => self.open_table(name)?.filter(|view| view.width() == width).ok_or_else(|| {
                error!(InvalidArgument, "a table of this store is named \"{width}/NAME\", not {name:?}")
            })?,
            false => {
                if self.views.all().iter().any(|other| other.name() != name) {
                    return Err(cannot("keep two tables' keys apart"));
                }
                let Settings { optimizer, nonfinite, .. } = settings;
                if settings != (Settings { optimizer, nonfinite, ..Settings::default() }) {
                    return Err(cannot("give a table an initializer, a dtype, or limits on its rows"));
                }
                let servers = self.row_store().optimizer()?;
                if without_rate(optimizer) != without_rate(servers) {
                    let servers = json!(servers);
                    return Err(cannot(&format!(
                        "change the servers' optimizer, {servers}, except for its rate"
                    )));
                }
                self.views.create(&Description::new(name, width, settings), exist_ok)?
            }
        };
        match timed(SIDE, Operation::Init, |_| self.row_store().register(self.name_of(name), width)) {
            // A reader needs no name.
            Ok(()) | Err(Error { status: Status::ReadOnly, .. }) => Ok(view),
            Err(cause) => {
                self.views.remove(name);
                Err(cause)
            }
        }
    }

    fn write_rows(&self, parts: Vec<Write>) -> Result<()> {
        parts.iter().try_for_each(|part| part.table.check_alive())?;
        let (metadata, parts): (Vec<_>, Vec<_>) =
            parts.into_iter().partition(|part| self.is_metadata(&part.table));
        metadata.iter().try_for_each(|part| self.write_metadata(part))?;
        if parts.is_empty() {
            return Ok(());
        }
        timed(SIDE, Operation::Write, |_| rows::write(&*self.row_store(), &parts))
    }

    fn delete(&self, table: &TableHandle, keys: &[u64]) -> Result<u64> {
        if self.is_metadata(table) {
            let delete = |&key| self.row_store().metadata(ExtRequest::DeleteMetadata { key }).map(drop);
            return keys.iter().try_for_each(delete).map(|()| 0);
        }
        rows::delete(&*self.row_store(), table.width(), keys)
    }
}

impl Backend for Client {
    fn tables(&self) -> &TableMap {
        &self.views
    }

    fn exec(&self) -> &Exec {
        &self.exec
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        let width = match (self.views.get(name), name.split_once('/')) {
            (None, _) if self.is_for_operators() && name == METADATA => Some(METADATA_WIDTH),
            (None, Some((width, _))) if self.is_for_operators() => width.parse().ok(),
            (view, _) => return Ok(view),
        };
        let make = |width| {
            let settings = Settings { optimizer: self.row_store().optimizer()?, ..Settings::default() };
            self.views.create(&Description::new(name, width, settings), true)
        };
        width.map(make).transpose()
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        Ok(table.describe_without_rows())
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        let rows = self.rows_by_width()?.get(&table.width()).copied().unwrap_or(0);
        Ok(TableStats { rows, ..table.stats_without_rows() })
    }

    fn stats(&self) -> Result<JsonObject> {
        let widths = match self.rows_by_width() {
            Err(Error { status: Status::Unavailable, .. }) => None,
            counted => Some(counted?),
        };
        let of_view = |view: &Arc<TableHandle>| {
            let mut stats = json!(view.stats_without_rows());
            stats["rows"] = json!(widths.as_ref().map(|it| it.get(&view.width()).unwrap_or(&0)));
            (view.name().into(), stats)
        };
        let own = json!({
            "threads": self.exec.workers.threads(),
            "kernels": self.exec.kernels.name(),
            "rows": widths.as_ref().map(|it| it.values().fold(0, |sum, &rows| rows.saturating_add(sum))),
            "widths": widths,
            "tables": self.views.all().iter().map(of_view).collect::<JsonObject>(),
        });
        let parts = [own, self.row_store().describe()];
        Ok(parts.iter().filter_map(Value::as_object).flat_map(JsonObject::clone).collect())
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        parts.into_iter().try_for_each(|part| {
            part.table.check_alive()?;
            if self.is_metadata(&part.table) {
                return self.read_metadata(part);
            }
            timed(SIDE, Operation::Read, |keys| {
                *keys = part.keys.ids.len();
                rows::read(&*self.row_store(), part, self.exec.kernels, self.is_for_operators())
            })
        })
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        rows::contains(&*self.row_store(), table.width(), keys, found)
    }

    fn prefetch(&self, _: &Arc<TableHandle>, _: &[u64]) -> Result<()> {
        Ok(())
    }

    fn list_keys(&self, table: &TableHandle, from: Cursor, keys: &mut Vec<u64>) -> Result<Option<Cursor>> {
        table.check_alive()?;
        let listing = self.row_store().list((!self.is_metadata(table)).then_some(table.width()), from)?;
        keys.extend(listing.keys);
        Ok(listing.next)
    }

    fn changes(&self, _: &[(&TableHandle, &[ChangePosition])], _: bool) -> Result<Vec<Changes>> {
        bail!(
            InvalidArgument,
            "RecStore's protocol cannot keep a cache up to date; connect to recore's servers"
        )
    }

    fn check_writable(&self) -> Result<()> {
        Ok(())
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        match mutation {
            Mutation::Write(parts) => self.write_rows(parts).map(Into::into),
            Mutation::Update(parts) => self.take_steps(Step::of_parts(&self.exec, &parts)).map(Into::into),
            Mutation::Step { tables, keeps } => {
                use_pending(tables, keeps, |steps| self.take_steps(steps)).map(Into::into)
            }
            Mutation::Delete(table, keys) => self.delete(table, keys).map(Into::into),
            Mutation::Clear(table) => {
                self.row_store().clear()?;
                table.check_alive().map(|()| table.clear_pending()).map(Into::into)
            }
            Mutation::SetRate(table, lr) => table.set_lr(lr).map(|_| Applied::default()),
            Mutation::CreateTable { name, width, schema, exist_ok } => {
                self.create_view(name, width, schema.settings, exist_ok).map(Into::into)
            }
            Mutation::SetSteps(..) | Mutation::SkipStep(_) => Err(cannot("set the count of steps")),
            Mutation::Import(..) => Err(cannot("import records")),
            Mutation::Configure(..) => Err(cannot("change a table's settings")),
            Mutation::DropTable(_) => Err(cannot("drop a table")),
        }
    }

    fn close(&self, _: bool) -> Result<()> {
        require!(!self.is_for_operators(), "RecStore's operators share this store, so it stays open");
        self.views.close();
        Ok(())
    }

    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        Err(cannot("take or use checkpoints, or compact a store"))
    }
}
