//! Turns table batches and DDL into the engine's calls.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use recore_common::trace::{Span, TableAccess};
use recore_common::{Error, Result, Status, bail, require};
use recore_engine::{
    Backend, Bags, Cursor, DType, Format, Gradients, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation,
    NonFinite, PARTITIONS, Pooling, Rounding, Schema, SchemaEdit, Step, TableHandle, Write, check_fits,
    inlined, partition_of, table_replaced,
};

use super::request::MutationRequest;
use super::shard::Shard;
use crate::metadata::check_fits_cluster;
use crate::wire::{
    self, BatchHeader, BatchReply, Ddl, Flags, Kind, MutationResult, PartitionResults, TableBatch,
    decode_rows,
};

/// A batch that has been checked against its table.
struct Bound<'a> {
    table: Arc<TableHandle>,
    batch: TableBatch<'a>,
    /// A mutation's, once they have been decoded.
    rows: Cow<'a, [f32]>,
}

type Reply<'a> = BatchReply<&'a mut [u8]>;

impl<'a> Bound<'a> {
    /// How gradients are packed depends on the settings, so they must be for the current ones.
    fn new(shard: &Shard, kind: Kind, batch: TableBatch<'a>) -> Result<Self> {
        let (table, header @ BatchHeader { tag, .. }) = (shard.table(batch.table)?, batch.header);
        let is_its_tag = [0, table.tag()].contains(&tag) || !kind.has_gradients() && tag == table.identity();
        let state_fits = !header.has(Flags::STATE) || table.state_width() == header.state_width as usize;
        if !(is_its_tag && state_fits && table.width() == header.width as usize) {
            return Err(table_replaced(batch.table));
        }
        Ok(Self { table, batch, rows: Cow::default() })
    }

    fn has(&self, flag: Flags) -> bool {
        self.batch.header.has(flag)
    }

    fn keys(&self) -> Result<Keys<'a>> {
        let TableBatch { keys, offsets, weights, .. } = self.batch;
        let weights = self.has(Flags::WEIGHTS).then(|| weights.into());
        let bags = || Bags { offsets: offsets.into(), weights, pooling: Pooling::Sum };
        Keys::new(keys, self.has(Flags::BAGS).then(bags), None)
    }

    fn shape(&self) -> (usize, usize) {
        (self.batch.header.rows as usize, self.table.width())
    }

    fn state_shape(&self) -> (usize, usize) {
        (self.batch.header.rows as usize, self.batch.header.state_width as usize)
    }

    /// The rows go to `wide`, if there is one, and otherwise straight into the reply.
    fn lookup<'o>(&self, reply: &'o mut Reply, wide: Option<&'o mut [f32]>) -> Result<Lookup<'a, 'o>> {
        let Reply { rows, state, found } = reply;
        let missing = if self.has(Flags::ZEROS) { Missing::Zeros } else { Missing::Initial };
        let out = MatrixMut::new("out", wide.unwrap_or_else(|| cast_slice_mut(rows)), self.shape())?;
        let mut lookup = Lookup::new(self.table.clone(), self.keys()?, missing, out)?;
        lookup.is_scan = self.has(Flags::SCAN);
        if self.has(Flags::STATE) {
            let state = MatrixMut::new("state", cast_slice_mut(state), self.state_shape())?;
            lookup = lookup.with_state(state)?;
        }
        if self.has(Flags::FOUND) { lookup.with_found(found) } else { Ok(lookup) }
    }

    fn write(&self) -> Result<Write<'_>> {
        let rows = Matrix::new("rows", &self.rows, None, self.shape())?;
        let state = || Matrix::new("state", self.batch.state, None, self.state_shape());
        Write::new(self.table.clone(), self.keys()?, rows, self.has(Flags::STATE).then(state).transpose()?)
    }

    fn gradients(&self) -> Result<Gradients<'_>> {
        Gradients::new(self.table.clone(), self.keys()?, Matrix::new("rows", &self.rows, None, self.shape())?)
    }
}

/// Adds the batches to a trace. Returns the number of keys.
pub fn describe<'a>(shard: &Shard, span: &mut Span, batches: impl Iterator<Item = TableBatch<'a>>) -> usize {
    let describe = |batch: TableBatch| {
        span.add_tables(|| {
            let access = shard.table(batch.table).ok()?.access(batch.keys.len(), batch.header.rows as usize);
            Some(TableAccess { sample: TableAccess::sample_of(batch.keys, 8), ..access })
        });
        batch.keys.len()
    };
    batches.map(describe).sum()
}

/// The reply `is_shared` if the client reads it in place.
pub fn read(
    shard: &Shard,
    kind: Kind,
    batches: &[TableBatch],
    replies: &mut [Reply],
    is_shared: bool,
) -> Result<()> {
    shard.check_consistent()?;
    let parts = batches.iter().map(|&batch| Bound::new(shard, kind, batch)).collect::<Result<Vec<_>>>()?;
    let (store, mut pairs) = (&shard.store, parts.iter().zip(&mut *replies));
    if kind != Kind::Read {
        return pairs.try_for_each(|(Bound { table, batch, .. }, reply)| match kind {
            Kind::Contains => store.contains(table, batch.keys, reply.found),
            _ => store.prefetch(table, batch.keys),
        });
    }
    let dtype = |part: &Bound| part.batch.header.format().dtype;
    let widened = |it: &Bound| (dtype(it) != DType::F32).then(|| vec![0.0; it.shape().0 * it.shape().1]);
    let mut wide: Vec<Option<Vec<f32>>> = parts.iter().map(widened).collect();
    let lookups = pairs.zip(&mut wide).map(|((part, reply), wide)| {
        let mut lookup = part.lookup(reply, wide.as_deref_mut())?;
        lookup.is_for_another_core = is_shared && dtype(part) == DType::F32;
        Ok(lookup)
    });
    store.lookup(lookups.collect::<Result<_>>()?)?;
    for ((part, reply), wide) in parts.iter().zip(replies).zip(wide) {
        let Some(wide) = wide else { continue };
        let (kernels, format) = (store.exec().kernels, Format::new(dtype(part), wide.len()));
        inlined!(kernels.run_at(format), |format| format.encode(&wide, reply.rows, Rounding::Nearest));
    }
    Ok(())
}

/// Applies one session's mutation, or those of all the ranks of a group as one. In a cluster, a count or a norm goes to
/// `by_partition`, since other servers have some of the same keys.
pub fn mutate(
    shard: &Shard,
    requests: &[MutationRequest],
    by_partition: Option<&mut PartitionResults>,
) -> Result<u64> {
    requests.iter().try_for_each(|request| shard.check_epoch(request.epoch))?;
    let MutationRequest { kind, client, ref body, .. } = requests[0];
    if kind == Kind::Norm {
        return shard.check_consistent().and_then(|()| apply(shard, requests, by_partition));
    }
    let ddl = if kind == Kind::Ddl { Some(wire::from_json(&body.joined()?)?) } else { None };
    let is_drop = matches!(ddl, Some(Ddl::DropTable { .. }));
    ddl.iter().filter(|_| by_partition.is_some()).try_for_each(check_for_cluster)?;
    shard.begin_mutation()?;
    let result =
        ddl.map_or_else(|| apply(shard, requests, by_partition), |ddl| apply_ddl(shard, client, ddl));
    let had_no_memory = kind != Kind::Ddl && result.status() == Status::OutOfMemory;
    if result.is_rejected() || had_no_memory || is_drop && result == Ok(0) {
        shard.cancel_mutation();
    }
    result
}

/// Whether the table's rows can be converted depends on their values, which differ from server to server.
pub fn check_convertible(shard: &Shard, table: &Arc<TableHandle>, dtype: DType) -> Result<()> {
    let mut next = (dtype == DType::Int8 && table.settings().dtype != dtype).then(Cursor::default);
    while let Some(from) = next {
        let page = shard.list_keys(table.name(), from, None)?;
        for keys in page.keys.chunks(256) {
            let mut rows = vec![0.0; keys.len() * table.width()];
            let out = MatrixMut::new("out", &mut rows, (keys.len(), table.width()))?;
            let mut lookup = Lookup::new(table.clone(), Keys::new(keys, None, None)?, Missing::Zeros, out)?;
            lookup.is_scan = true;
            shard.store.lookup(vec![lookup]).and_then(|()| check_fits(table.name(), dtype, [&rows[..]]))?;
        }
        next = page.next;
    }
    Ok(())
}

fn check_for_cluster(ddl: &Ddl) -> Result<()> {
    match ddl {
        Ddl::CreateTable { name, settings, .. }
        | Ddl::Configure { name, schema: Schema { settings, .. } } => check_fits_cluster(name, settings),
        _ => Ok(()),
    }
}

fn apply(
    shard: &Shard,
    requests: &[MutationRequest],
    by_partition: Option<&mut PartitionResults>,
) -> Result<u64> {
    let kind = requests[0].kind;
    let (mut parts, mut named) = (Vec::new(), Vec::new());
    for request in requests {
        let first = parts.len();
        request.body.frames()?;
        for batch in request.body.batches(request.kind) {
            parts.push(Bound::new(shard, request.kind, batch?)?);
        }
        let mut tables: Vec<&str> = parts[first..].iter().map(|part| part.batch.table).collect();
        tables.sort_unstable();
        tables.dedup();
        named.push((request.kind, tables));
    }
    if let Some(rank) = named.iter().position(|call| *call != named[0]) {
        let (first, other) = (&named[0], &named[rank]);
        bail!(
            InvalidArgument,
            "the ranks must make the same calls, but rank 0 made {first:?} and rank {rank} {other:?}"
        );
    }
    // A group's step counts as its first rank's.
    if kind != Kind::Norm {
        shard.writers.record(requests[0].client, named[0].1.iter().copied());
    }
    if kind == Kind::Delete {
        return delete(shard, &parts, by_partition);
    }
    for Bound { batch, rows, .. } in &mut parts {
        *rows = decode_rows(shard.store.exec().kernels, batch.header.format(), batch.rows)?;
    }
    match kind {
        Kind::Write => {
            let writes = parts.iter().map(Bound::write).collect::<Result<_>>()?;
            shard.store.apply(Mutation::Write(writes)).map(|_| 0)
        }
        Kind::Update => update(shard, &parts).map(|()| 0),
        _ => norm(shard, &parts, by_partition).map(f64::to_bits),
    }
}

fn nonzero(values: impl Iterator<Item = u64>) -> PartitionResults {
    (0..).zip(values).filter(|it| it.1 != 0).collect()
}

fn delete(shard: &Shard, parts: &[Bound], by_partition: Option<&mut PartitionResults>) -> Result<u64> {
    let Some(first) = parts.first() else { return Ok(0) };
    require!(parts.iter().all(|part| part.batch.table == first.batch.table), "a deletion has one table");
    let mut keys = parts.iter().map(|part| part.batch.keys).collect::<Vec<_>>().concat();
    if let Some(by_partition) = by_partition {
        keys.sort_unstable();
        keys.dedup();
        let (mut found, mut counts) = (vec![0; keys.len()], [0; PARTITIONS]);
        shard.store.contains(&first.table, &keys, &mut found)?;
        keys.iter().zip(found).for_each(|(&key, found)| counts[partition_of(key)] += u64::from(found));
        *by_partition = nonzero(counts.into_iter());
    }
    Ok(shard.store.apply(Mutation::Delete(&first.table, &keys))?.count)
}

/// Every shard is told of a gradient that is not finite, whichever has its key, so all treat the step alike.
fn update(shard: &Shard, parts: &[Bound]) -> Result<()> {
    let mut steps = BTreeMap::new();
    for part in parts {
        let (.., is_finite) = steps.entry(part.batch.table).or_insert((&part.table, part.batch.header, true));
        *is_finite &= !part.has(Flags::NON_FINITE);
    }
    steps.values().try_for_each(|&(table, _, is_finite)| table.accepts_step(is_finite).map(drop))?;
    let is_skipped = |name: &str| !steps[name].2 && steps[name].0.settings().nonfinite == NonFinite::Skip;
    let taken = parts.iter().filter(|part| !is_skipped(part.batch.table));
    let taken = taken.map(|part| part.gradients()?.at_rate(steps[part.batch.table].1.rate));
    shard.store.apply(Mutation::Update(taken.collect::<Result<_>>()?))?;
    let finished = steps.iter().try_for_each(|(name, &(table, header, _))| match is_skipped(name) {
        true => shard.store.apply(Mutation::SkipStep(table)).map(drop),
        false if header.has(Flags::SCHEDULED) || header.rate == table.lr() => Ok(()),
        false => shard.store.apply(Mutation::SetRate(table, header.rate)).map(drop),
    });
    // A retry would take the step again.
    finished.map_err(Error::part_way)
}

fn norm(shard: &Shard, parts: &[Bound], by_partition: Option<&mut PartitionResults>) -> Result<f64> {
    if parts.iter().any(|part| part.has(Flags::NON_FINITE)) {
        by_partition.into_iter().for_each(|it| it.push((0, f64::NAN.to_bits())));
        return Ok(f64::NAN);
    }
    let order = parts.first().map_or(1.0, |part| part.batch.header.rate);
    let gradients = parts.iter().map(Bound::gradients).collect::<Result<Vec<_>>>()?;
    let (exec, steps) = (shard.store.exec(), Step::of_parts(shard.store.exec(), &gradients));
    let Some(by_partition) = by_partition else { return Step::norm(exec, &steps, order) };
    *by_partition = nonzero(Step::norms_by_partition(exec, &steps, order)?.into_iter().map(f64::to_bits));
    Ok(0.0)
}

pub fn set_rates(shard: &Shard, rates: &BTreeMap<String, f64>) -> Result<()> {
    for (name, &lr) in rates {
        if let Some(table) = shard.store.tables().get(name).filter(|table| table.lr() != lr) {
            shard.begin_mutation().and_then(|()| shard.store.apply(Mutation::SetRate(&table, lr)))?;
        }
    }
    Ok(())
}

/// Shard 0 gets a table's creation, configuration or removal first, and resolves any race. The others only follow.
fn apply_ddl(shard: &Shard, client: u64, ddl: Ddl) -> Result<u64> {
    let (store, follows) = (&shard.store, shard.index() > 0);
    match ddl {
        Ddl::CreateTable { name, width, settings, inherits, dense_keys, exist_ok } => {
            let mut schema = Schema::from(settings);
            (schema.inherits, schema.dense_keys) = (inherits, dense_keys);
            let create = |exist_ok| store.create_table(&name, width, schema, exist_ok);
            match create(exist_ok || follows) {
                Err(Error { status: Status::AlreadyExists, .. }) if follows => {
                    store.apply(Mutation::DropTable(&name)).and_then(|_| create(false))
                }
                result => result,
            }?;
        }
        Ddl::Configure { name, schema } => {
            let edit = SchemaEdit::Revision { schema, is_follower: follows };
            let result = shard.table(&name).and_then(|table| store.apply(Mutation::Configure(&table, edit)));
            result.map_err(|cause| match cause.status {
                // The other shards will not get this, so it must not count in the digest.
                Status::NotFound if !follows => Error { status: Status::AlreadyExists, ..cause },
                _ => cause,
            })?;
        }
        Ddl::DropTable { name } => {
            shard.writers.forget(&name);
            let existed = store.apply(Mutation::DropTable(&name))?.count > 0;
            if existed {
                shard.watchers.close_all();
                tracing::warn!(table = name, "dropped a table");
            }
            return Ok(existed.into());
        }
        Ddl::Clear { name } => {
            store.apply(Mutation::Clear(&*shard.table(&name)?))?;
            shard.writers.record(client, [name.as_str()]);
            tracing::warn!(table = name, "cleared a table");
        }
        Ddl::SetSteps { name, steps } => _ = store.apply(Mutation::SetSteps(&*shard.table(&name)?, steps))?,
        Ddl::SetRates { rates } => set_rates(shard, &rates)?,
    }
    Ok(0)
}
