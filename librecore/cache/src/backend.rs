//! A backend with caches in front of it. Whatever reads or changes a table through it sees the current rows.

use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use recore_common::{Result, bail};
use recore_engine::{
    Applied, Backend, ChangePosition, Changes, Checkpoints, Cursor, Description, Exec, Gradients, JsonObject,
    Lookup, Mutation, Shards, TableHandle, TableMap, TableStats, accumulate, check_norm_order,
    discard_pending, pending_norm, scale_pending,
};
use serde_json::{Value, json};

use crate::cache::Cache;
use crate::context::Options;
use crate::gradients::norm_of_norms;
use crate::stats::Stats;

pub struct CachedBackend {
    inner: Arc<dyn Backend>,
    /// No table is in two. Their locks are taken in this order.
    caches: ArcSwap<Vec<Arc<Cache>>>,
    /// Held while that list changes.
    changing: Mutex<()>,
}

impl CachedBackend {
    pub fn new(inner: Arc<dyn Backend>) -> Self {
        Self { inner, caches: ArcSwap::default(), changing: Mutex::default() }
    }

    /// The backend itself, which may lack rows and steps that the caches have.
    pub fn inner(&self) -> &dyn Backend {
        &*self.inner
    }

    pub fn caches(&self) -> Arc<Vec<Arc<Cache>>> {
        self.caches.load_full()
    }

    pub fn add_cache(&self, mut tables: Vec<Arc<TableHandle>>, options: &Options) -> Result<Arc<Cache>> {
        let (_changing, caches) = (self.changing.lock().unwrap(), self.caches());
        tables.sort_by(|a, b| a.name().cmp(b.name()));
        tables.dedup_by(|a, b| Arc::ptr_eq(a, b));
        if let Some(table) = tables.iter().find(|table| caches.iter().any(|cache| cache.has(table))) {
            bail!(AlreadyExists, "table {:?} has a cache already; free that one first", table.name());
        }
        let cache = Arc::new(Cache::new(self.inner.clone(), tables, options)?);
        self.caches.store(Arc::new(caches.iter().chain([&cache]).cloned().collect()));
        Ok(cache)
    }

    /// If it `saves`, and the backend cannot take the cache's rows, the cache stays.
    pub fn remove_cache(&self, cache: &Arc<Cache>, saves: bool) -> Result<()> {
        let _changing = self.changing.lock().unwrap();
        let refused = cache.close(saves)?;
        self.caches
            .store(Arc::new(self.caches().iter().filter(|it| !Arc::ptr_eq(it, cache)).cloned().collect()));
        if saves { refused } else { Ok(()) }
    }

    /// The one that has all these tables.
    pub fn cache_of<'a>(
        &self,
        tables: impl Iterator<Item = &'a Arc<TableHandle>> + Clone,
    ) -> Option<Arc<Cache>> {
        self.caches.load().iter().find(|cache| tables.clone().all(|table| cache.has(table))).cloned()
    }

    /// As a trace records them: all the caches' counters together, if there are any.
    pub fn totals(&self) -> Option<Value> {
        let all = Vec::from_iter(self.caches().iter().map(|cache| cache.stats()));
        let sum = |counter: fn(&Stats) -> u64| all.iter().map(counter).sum::<u64>();
        let totals = json!({
            "hits": sum(|it| it.hits),
            "misses": sum(|it| it.misses),
            "fetched_bytes": sum(|it| it.fetched_bytes),
            "written_bytes": sum(|it| it.written_bytes),
            "wait": sum(|it| (it.wait_seconds * 1e6) as u64),
        });
        (!all.is_empty()).then_some(totals)
    }

    /// Fails once for each cache's step that was refused after its call had returned, as far as is known.
    pub fn check_refused(&self) -> Result<()> {
        self.caches.load().iter().try_for_each(|cache| cache.check_refused())
    }

    pub fn flush_caches(&self) -> Result<()> {
        self.caches.load().iter().try_for_each(|cache| cache.flush())
    }

    fn before_reading<'a>(&self, tables: impl Iterator<Item = &'a TableHandle> + Clone) -> Result<()> {
        let is_newer =
            |it: &&Arc<Cache>| it.may_be_dirty() && tables.clone().any(|table| it.is_write_back(table));
        self.caches.load().iter().filter(is_newer).try_for_each(|cache| cache.flush())
    }

    /// Runs `body` while the backend has all the rows of those caches, and gets no others from them.
    fn with_paused<R>(
        &self,
        is_chosen: impl Fn(&Cache) -> bool,
        body: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let caches = self.caches();
        let paused = caches.iter().filter(|cache| is_chosen(cache)).map(|cache| cache.pause());
        let _paused = paused.map(|(paused, flushed)| flushed.map(|()| paused)).collect::<Result<Vec<_>>>()?;
        body()
    }

    /// For what takes a checkpoint.
    pub fn with_all_rows<R>(&self, body: impl FnOnce() -> Result<R>) -> Result<R> {
        self.with_paused(|_| true, body)
    }

    /// For a rollback. Only if it succeeds may rows be lost that the backend would not take.
    pub fn replacing_rows(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let caches = self.caches();
        let mut paused = Vec::from_iter(caches.iter().map(|cache| cache.pause().0));
        body().map(|()| paused.iter_mut().for_each(|cache| cache.discard()))
    }

    /// For what needs the table's pending gradients on the host.
    pub fn move_gradients_to_host(&self, table: &TableHandle) -> Result<()> {
        self.caches.load().iter().try_for_each(|cache| cache.move_gradients_to_host(table))
    }

    /// As the engine's function, after the gradients that caches hold.
    pub fn accumulate(&self, parts: Vec<Gradients>) -> Result<()> {
        self.check_writable()?;
        parts.iter().try_for_each(|part| self.move_gradients_to_host(part.table()))?;
        // The other ranks must hear of a gradient that is not finite, so a rank keeps it for the step.
        accumulate(self.exec(), parts, self.shards().is_some_and(|it| it.is_rank()))
    }

    pub fn discard_gradients(&self, tables: &[Arc<TableHandle>]) -> Result<()> {
        discard_pending(tables)?;
        self.caches
            .load()
            .iter()
            .for_each(|cache| tables.iter().for_each(|table| cache.discard_gradients(table)));
        Ok(())
    }

    pub fn scale_gradients(&self, tables: &[Arc<TableHandle>], factor: f64) -> Result<()> {
        scale_pending(tables, factor)?;
        self.caches.load().iter().for_each(|cache| cache.scale_gradients(tables, factor));
        Ok(())
    }

    pub fn gradient_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
        check_norm_order(order)?;
        let mut norms = vec![match self.shards() {
            Some(shards) => shards.gradient_norm(tables, order),
            None => pending_norm(self.exec(), tables, order),
        }?];
        for cache in self.caches().iter() {
            norms.extend(cache.norm(tables, order)?);
        }
        Ok(if let [only] = norms[..] {
            only
        } else {
            f64::from(norm_of_norms(norms.into_iter(), order) as f32)
        })
    }

    fn pending_keys(&self, table: &TableHandle) -> u64 {
        self.caches.load().iter().map(|cache| cache.pending_keys(table) as u64).sum()
    }

    /// The caches go first. The host has refused its own gradients already, as they came.
    fn step(&self, all: &[Arc<TableHandle>], keeps: bool) -> Result<Applied> {
        all.iter().try_for_each(|table| table.check_alive())?;
        let mut rest = all.to_vec();
        let result = self.caches().iter().try_for_each(|cache| cache.step(&mut rest, keeps)).and_then(|()| {
            rest.iter().try_for_each(|table| self.move_gradients_to_host(table))?;
            let step = Mutation::Step { tables: &rest, keeps };
            if rest.is_empty() { Ok(Applied::default()) } else { self.change(&tables_of(&step), step) }
        });
        let applied =
            result.map_err(|cause| if rest.len() < all.len() { cause.part_way() } else { cause })?;
        self.check_refused().map(|()| applied)
    }

    /// The caches hear of the change from the backend, before they next use their rows.
    fn change(&self, tables: &[*const TableHandle], mutation: Mutation) -> Result<Applied> {
        self.with_paused(|cache| cache.writes_back_any(tables), || self.inner.apply(mutation))
    }
}

/// The addresses of those whose rows, steps or layout it may change.
fn tables_of(mutation: &Mutation) -> Vec<*const TableHandle> {
    match *mutation {
        Mutation::Write(ref parts) => parts.iter().map(|part| Arc::as_ptr(&part.table)).collect(),
        Mutation::Update(ref parts) => parts.iter().map(|part| std::ptr::from_ref(part.table())).collect(),
        Mutation::Step { tables, .. } => tables.iter().map(Arc::as_ptr).collect(),
        // A schedule may change a momentum at every step.
        Mutation::Configure(table, ref edit)
            if table
                .schema()
                .edited(table.name(), edit)
                .is_ok_and(|new| new.has_same_rows(&table.schema())) =>
        {
            Vec::new()
        }
        Mutation::SkipStep(table)
        | Mutation::Delete(table, _)
        | Mutation::Clear(table)
        | Mutation::SetSteps(table, _)
        | Mutation::Import(table, _)
        | Mutation::Configure(table, _) => vec![table],
        Mutation::SetRate(..) | Mutation::CreateTable { .. } | Mutation::DropTable(_) => Vec::new(),
    }
}

impl Backend for CachedBackend {
    fn tables(&self) -> &TableMap {
        self.inner.tables()
    }

    fn exec(&self) -> &Exec {
        self.inner.exec()
    }

    fn open_table(&self, name: &str) -> Result<Option<Arc<TableHandle>>> {
        self.inner.open_table(name)
    }

    fn describe(&self, table: &TableHandle) -> Result<Description> {
        let caches = self.caches.load();
        caches
            .iter()
            .filter(|it| it.may_be_dirty() && it.has(table))
            .try_for_each(|cache| cache.report_steps())?;
        self.inner.describe(table)
    }

    fn table_stats(&self, table: &TableHandle) -> Result<TableStats> {
        let stats = self.before_reading([table].into_iter()).and_then(|()| self.inner.table_stats(table))?;
        Ok(TableStats { pending_keys: stats.pending_keys + self.pending_keys(table), ..stats })
    }

    fn stats(&self) -> Result<JsonObject> {
        let (mut stats, caches) = (self.flush_caches().and_then(|()| self.inner.stats())?, self.caches());
        for table in self.tables().all().iter().filter(|_| !caches.is_empty()) {
            let own =
                stats.get_mut("tables").and_then(|all| all.get_mut(table.name())?.get_mut("pending_keys"));
            own.into_iter()
                .for_each(|keys| *keys = (keys.as_u64().unwrap_or(0) + self.pending_keys(table)).into());
        }
        if !caches.is_empty() {
            stats.insert("caches".into(), json!(Vec::from_iter(caches.iter().map(|cache| cache.stats()))));
        }
        Ok(stats)
    }

    fn lookup(&self, parts: Vec<Lookup>) -> Result<()> {
        self.before_reading(parts.iter().map(|part| &*part.table)).and_then(|()| self.inner.lookup(parts))
    }

    fn contains(&self, table: &TableHandle, keys: &[u64], found: &mut [u8]) -> Result<()> {
        self.before_reading([table].into_iter()).and_then(|()| self.inner.contains(table, keys, found))
    }

    fn prefetch(&self, table: &Arc<TableHandle>, keys: &[u64]) -> Result<()> {
        self.inner.prefetch(table, keys)
    }

    fn list_keys(&self, table: &TableHandle, from: Cursor, keys: &mut Vec<u64>) -> Result<Option<Cursor>> {
        self.before_reading([table].into_iter()).and_then(|()| self.inner.list_keys(table, from, keys))
    }

    fn changes(
        &self,
        tables: &[(&TableHandle, &[ChangePosition])],
        lists_keys: bool,
    ) -> Result<Vec<Changes>> {
        self.before_reading(tables.iter().map(|(table, _)| *table))?;
        self.inner.changes(tables, lists_keys)
    }

    fn check_writable(&self) -> Result<()> {
        self.inner.check_writable()
    }

    fn apply(&self, mutation: Mutation) -> Result<Applied> {
        if self.caches.load().is_empty() {
            return self.inner.apply(mutation);
        }
        let emptied = match mutation {
            Mutation::Step { tables, keeps } => return self.step(tables, keeps),
            Mutation::Clear(table) => self.tables().get(table.name()),
            Mutation::DropTable(name) => self.tables().get(name),
            _ => None,
        };
        let applied = self.change(&tables_of(&mutation), mutation)?;
        emptied.inspect(|table| self.caches.load().iter().for_each(|cache| cache.discard_gradients(table)));
        Ok(applied)
    }

    fn close(&self, saves: bool) -> Result<()> {
        self.with_paused(|_| saves, || self.inner.close(saves))?;
        self.caches().iter().try_for_each(|cache| self.remove_cache(cache, false))
    }

    /// The caller brings the caches into it, with `with_all_rows` or `replacing_rows`.
    fn checkpoints(&self) -> Result<&dyn Checkpoints> {
        self.inner.checkpoints()
    }

    fn shards(&self) -> Option<&dyn Shards> {
        self.inner.shards()
    }
}
