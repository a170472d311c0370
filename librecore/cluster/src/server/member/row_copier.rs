//! Copying some partitions' rows from one member while they change: first all of them, and then those that have changed.
//!
//! This server applies every mutation too, though with none of these keys. So a table may be cleared or converted here
//! before or after it is at the source. Either starts that table's copy again.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Result, Status, bail, random, require};
use recore_engine::{
    Backend, ChangePosition, Cursor, Import, Mutation, PartitionSet, RecordKind, TableHandle, key_of,
};

use super::peer::Peer;
use super::state::Member;
use crate::wire::{
    KeyPage, MemberReport, MutationResult, PeerRequest, Poll, PollReply, malformed, split_body,
};

/// The rows that one call brings, and that hold up mutations while they are stored.
const BATCH_BYTES: usize = 1 << 20;

/// The source keeps changed keys only for so long.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// A round this short is what the last one will take, while calls wait.
const SHORT_ROUND: Duration = Duration::from_millis(50);
/// It stops waiting for one after this many that were no shorter than the one before.
const FUTILE_ROUNDS: usize = 20;

pub struct RowCopier {
    member: Arc<Member>,
    task: u64,
    source: Peer,
    partitions: PartitionSet,
    /// Its id as a follower of both servers.
    follower: u64,
    tables: BTreeMap<String, TableCopy>,
    polled: Instant,
}

struct TableCopy {
    table: Arc<TableHandle>,
    /// At the source, and here.
    positions: [ChangePosition; 2],
    /// A new one trims partitions, which would take the wrong rows from a partial copy.
    max_rows: [Option<u64>; 2],
    scan: Option<Cursor>,
    changed: HashSet<u64>,
}

/// Runs one step of a long copy. If mutations came meanwhile, it then leaves them twice as much time.
pub fn paced<T>(member: &Member, step: impl FnOnce() -> T) -> T {
    let (began, applied) = (Instant::now(), member.applied());
    let result = step();
    if member.applied() != applied {
        std::thread::sleep((2 * began.elapsed()).min(POLL_INTERVAL));
    }
    result
}

/// Changes partitions that the server does not hold.
fn change(member: &Member, task: u64, change: impl FnOnce() -> Result<()>) -> Result<()> {
    member.step(task, || {
        member.shard().run_unsequenced(|| member.shard().begin_mutation().and_then(|()| change()))
    })
}

/// Deletes the table's rows and admission counts in partitions that the server does not hold.
pub fn delete_partitions(
    member: &Member,
    task: u64,
    table: &TableHandle,
    partitions: PartitionSet,
) -> Result<()> {
    let (shard, mut next) = (member.shard(), Some(Cursor::default()));
    while let Some(from) = next.filter(|_| shard.store.rows_in(table, partitions) != Ok(0)) {
        next = paced(member, || {
            let KeyPage { keys, next } = shard.list_keys(table.name(), from, Some(partitions))?;
            change(member, task, || shard.store.apply(Mutation::Delete(table, &keys)).map(drop))
                .map(|()| next)
        })?;
    }
    if !shard.store.read_counters(table, partitions).is_empty() {
        let none = Mutation::Import(table, Import::Counters(partitions, &[]));
        change(member, task, || shard.store.apply(none).map(drop))?;
    }
    Ok(())
}

impl RowCopier {
    pub fn new(member: Arc<Member>, task: u64, source: Peer, partitions: PartitionSet) -> Self {
        Self {
            member,
            task,
            source,
            partitions,
            follower: random(),
            tables: BTreeMap::new(),
            polled: Instant::now(),
        }
    }

    /// Says whether it has now heard of every change.
    fn poll(&mut self) -> Result<bool> {
        let Self { task, follower, partitions, .. } = *self;
        let positions = self.tables.iter().map(|(name, it)| (name.clone(), vec![it.positions[0]])).collect();
        let request =
            PeerRequest::Poll { follower, poll: Poll { only: None, positions, lag: None }, partitions };
        self.member.check_task(task)?;
        let PollReply { tables, keys } = PollReply::parse(&self.source.call_for_bytes(&request)?)?;
        let (store, mut keys, mut is_whole) = (&self.member.shard().store, &keys[..], true);
        let mut before = std::mem::take(&mut self.tables);
        for polled in tables {
            let (name, changed) =
                (polled.description.name, polled.count.and_then(|count| keys.split_off(..count)));
            let old = before.remove(&name);
            let from = Vec::from_iter(old.as_ref().map(|it| it.positions[1]));
            let follow = |table: Arc<TableHandle>| {
                Some((store.changed_keys(&table, follower, &from, usize::MAX / 2).ok()?, table))
            };
            let Some((own, table)) = store.tables().get(&name).and_then(follow) else {
                is_whole = false;
                continue;
            };
            let (positions, max_rows) = (
                [polled.end, own.end],
                [polled.description.schema.settings.max_rows, table.settings().max_rows],
            );
            let copy = match old.filter(|it| own.keys.is_some() && it.max_rows == max_rows).zip(changed) {
                Some((mut old, changed)) => {
                    old.changed.extend(changed);
                    TableCopy { positions, ..old }
                }
                None => {
                    ignore_if_dropped(delete_partitions(&self.member, task, &table, partitions))?;
                    TableCopy {
                        table,
                        positions,
                        max_rows,
                        scan: Some(Cursor::default()),
                        changed: HashSet::new(),
                    }
                }
            };
            self.tables.insert(name, copy);
            is_whole &= !polled.has_more;
        }
        self.polled = Instant::now();
        Ok(is_whole)
    }

    fn copy(&mut self, table: &TableHandle, keys: &[u64]) -> Result<()> {
        let record_bytes = || RecordKind::Rows.bytes(&table.describe_without_rows());
        for keys in keys.chunks(BATCH_BYTES.div_ceil(record_bytes())) {
            let reply = self
                .source
                .call_for_bytes(&PeerRequest::Rows { table: table.name().into(), keys: keys.into() })?;
            let (bytes, records): (usize, _) = split_body(&reply)?;
            let store = &self.member.shard().store;
            change(&self.member, self.task, || {
                if bytes != record_bytes() {
                    bail!(NotFound, "the table has other settings here");
                }
                let mut present = records.chunks_exact(bytes).map(key_of).peekable();
                let gone =
                    Vec::from_iter(keys.iter().copied().filter(|key| present.next_if_eq(key).is_none()));
                if present.next().is_some() || !keys.iter().all(|&key| self.partitions.has_key(key)) {
                    return Err(malformed("key"));
                }
                store.apply(Mutation::Delete(table, &gone))?;
                store.apply(Mutation::Import(table, Import::Rows(records))).map(drop)
            })?;
        }
        Ok(())
    }

    fn copy_page(&mut self, table: &TableHandle, from: Cursor) -> Result<Option<Cursor>> {
        let request = PeerRequest::List { table: table.name().into(), from, partitions: self.partitions };
        let KeyPage { keys, next } = self.source.call(&request)?;
        self.copy(table, &keys).map(|()| next)
    }

    /// After a failure that only means a change of the table, its copy starts again. Returns the result otherwise.
    fn unless_changed<T>(&mut self, table: &TableHandle, result: Result<T>) -> Result<Option<T>> {
        let result = ignore_if_dropped(result)?;
        self.tables.retain(|name, _| result.is_some() || name != table.name());
        Ok(result)
    }

    /// Takes the rows as they were when it began, or later. Says whether it has.
    pub fn round(&mut self) -> Result<bool> {
        let (member, mut is_whole) = (self.member.clone(), self.poll()?);
        let names = Vec::from_iter(self.tables.keys().cloned());
        while let Some((table, from)) = self.tables.values().find_map(|it| Some((it.table.clone(), it.scan?)))
        {
            let next = paced(&member, || self.copy_page(&table, from));
            let next = self.unless_changed(&table, next)?.flatten();
            self.tables.entry(table.name().into()).and_modify(|it| it.scan = next);
            if self.polled.elapsed() > POLL_INTERVAL {
                is_whole &= self.poll()?;
            }
        }
        for name in &names {
            let Some(copy) = self.tables.get_mut(name) else { continue };
            let (table, keys) = (copy.table.clone(), Vec::from_iter(std::mem::take(&mut copy.changed)));
            for keys in keys.chunks(1 << 16) {
                let copied = self.copy(&table, keys);
                self.unless_changed(&table, copied)?;
                if self.polled.elapsed() > POLL_INTERVAL {
                    is_whole &= self.poll()?;
                }
            }
        }
        Ok(is_whole
            && names.iter().eq(self.tables.keys())
            && self.tables.values().all(|it| it.scan.is_none()))
    }

    pub fn catch_up(&mut self) -> Result<()> {
        let (mut last, mut futile) = (Duration::MAX, 0);
        while futile < FUTILE_ROUNDS {
            let began = Instant::now();
            if self.round()? && began.elapsed() < SHORT_ROUND {
                break;
            }
            futile += usize::from(began.elapsed() >= std::mem::replace(&mut last, began.elapsed()));
        }
        Ok(())
    }

    /// Nothing changes at either server meanwhile.
    pub fn finish(&mut self) -> Result<()> {
        let MemberReport { report, .. } = self.source.call(&PeerRequest::Probe)?;
        let own = self.member.report()?.report;
        let is_level = (report.applied, report.rollbacks, report.has_lost_updates)
            == (own.applied, own.rollbacks, false);
        require!(is_level && self.partitions.without(report.held).is_empty(), "the source has moved on");
        // The first may find a table that it has not heard of.
        let mut rounds = (0..3).map(|_| self.round());
        require!(rounds.find(|it| it != &Ok(false)).transpose()?.is_some(), "the servers' tables differ");
        let (store, partitions) = (&self.member.shard().store, self.partitions);
        for (name, TableCopy { table, .. }) in &self.tables {
            let reply =
                self.source.call_for_bytes(&PeerRequest::Counters { table: name.clone(), partitions })?;
            let (rows, counters): (u64, _) = split_body(&reply)?;
            require!(
                rows == store.rows_in(table, partitions)?,
                "the copy of table {name:?} is not the size of its source"
            );
            if table.settings().admit_after > 1 {
                let import = Mutation::Import(table, Import::Counters(partitions, counters));
                change(&self.member, self.task, || store.apply(import).map(drop))?;
            }
        }
        Ok(())
    }
}

pub fn ignore_if_dropped<T>(result: Result<T>) -> Result<Option<T>> {
    if result.status() == Status::NotFound { Ok(None) } else { result.map(Some) }
}
