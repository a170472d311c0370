//! Steps. Whichever way gradients travel, each key's are summed in input order, as an embedded store sums them.

use std::sync::Arc;
use std::time::Instant;

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, Status};
use recore_engine::{
    Batch, DType, Format, Gradients, Rounding, Step, TableHandle, Term, check_norm_order, count_keys,
    discard_pending, inlined, pending_norm, terms_of, use_pending,
};
use recore_transfer::Frame;

use super::DataPlane;
use super::pack::{Chunk, Routed, Rows, to_frames};
use super::routing::{Routing, ShardBags, ShardedKeys, begins_with_more_than};
use crate::client::connection::{ShardResults, ShardedMutation, View};
use crate::wire::{BatchHeader, Flags, Header, Kind, TableBatchMut};

/// Each shard's, once it has given one.
type Results = Vec<Option<u64>>;

/// The shards that a cluster counts as when it chooses an encoding that rounds.
const USUAL_SHARDS: usize = 4;

/// How one table's gradients are sent.
enum Encoding<'a> {
    /// One for each distinct key, from each occurrence's gradient and weight. A read's routing lacks the replicas, so
    /// in a cluster the keys are sorted again.
    Merged(Arc<Routing>, Option<ShardedKeys>, Vec<Term<'a>>),
    /// As they came, for each shard; and the gradients of all the batches, one after another.
    InBags(Vec<ShardBags>, Vec<&'a [f32]>),
}

impl DataPlane {
    /// `is_skipped` if the table will take none of the gradients.
    fn choose_encoding<'a>(&self, view: &View, step: &Step<'a>, is_skipped: bool) -> Result<Encoding<'a>> {
        let (shards, width, salt) = (view.shards().len(), step.table.width(), step.table.salt());
        let batches = if is_skipped { &[] } else { &step.batches[..] };
        let keys: Vec<_> = batches.iter().map(|batch| &batch.keys).collect();
        count_keys(keys.iter().copied())?;
        let kept = if let [only] = keys[..] { self.routings.take(only) } else { None };

        // The encoding decides how several ranks' sums are rounded, so theirs must not depend on the shards.
        let spread = if view.map().is_some() && self.wire != DType::F32 { USUAL_SHARDS } else { shards };
        let spread = self.cluster.rank().map_or(spread, |rank| rank.size as usize);
        let bagged_rows: usize = keys.iter().map(|keys| ShardBags::rows_of(keys, spread)).sum();
        let stays_in_bags = step.table.settings().needs_each_occurrence()
            || keys.first().map_or(Ok(false), |first| begins_with_more_than(bagged_rows, first, salt))?;
        if !stays_in_bags {
            let lacks_replicas = kept.is_some() && view.map().is_some();
            let routing = kept.map_or_else(|| Routing::new(&keys, &view.holders, salt).map(Arc::new), Ok)?;
            if bagged_rows >= routing.dedup.keys().len() {
                let sorted =
                    lacks_replicas.then(|| ShardedKeys::distinct(&keys, &view.holders, &routing.dedup));
                return Ok(Encoding::Merged(
                    routing,
                    sorted.transpose()?,
                    terms_of(batches, self.gradient_scale)?,
                ));
            }
        }
        let (mut bags, mut grads) = (ShardBags::for_shards(shards), Vec::new());
        for Batch { keys, grads: own, scale } in batches {
            ShardBags::deal(&mut bags, &view.holders, keys, Some(scale * self.gradient_scale), grads.len())?;
            grads.extend((0..keys.rows()).map(|row| own.row(row, width)));
        }
        Ok(Encoding::InBags(bags, grads))
    }

    fn is_finite(&self, step: &Step) -> Result<bool> {
        let scale = f64::from(self.gradient_scale.abs());
        if self.cluster.rank().is_none() && scale <= 1.0 {
            return step.is_finite(&self.exec);
        }
        // Only one shard would see that the ranks' sum is infinite, so none may come near it.
        let size = self.cluster.rank().map_or(1, |rank| rank.size);
        Ok(step.bound * scale * f64::from(size) < f64::from(f32::MAX / 2.0))
    }

    /// `order` is for a norm, and makes it one. A shard that has given its result gets no batches.
    fn encode(&self, mut steps: Vec<Step>, order: Option<f64>, results: &Results) -> Result<ShardedMutation> {
        let (view, _span) = (self.retry_log.view()?, Span::child(Layer::Client, "pack"));
        let kind = if order.is_some() { Kind::Norm } else { Kind::Update };
        // Gradients span too wide a range for float16.
        let dtype = if self.wire == DType::F32 { DType::F32 } else { DType::Bf16 };
        steps.sort_by_key(|step| step.table.name());
        let (mut headers, mut encodings) = (Vec::new(), Vec::new());
        for step in &steps {
            step.table.check_alive()?;
            // Taken first, so that if the settings change meanwhile, the shards refuse what follows.
            let (tag, is_scheduled) = (step.table.tag(), step.table.lr() != step.table.schema().lr);
            let is_finite = self.is_finite(step)?;
            // A rank that is refused must still tell the others.
            let is_taken = match step.table.accepts_step(is_finite) {
                Err(_) if self.cluster.rank().is_some() => false,
                is_taken => is_taken?,
            };
            let header = BatchHeader::new(step.table, dtype).with(Flags::NON_FINITE, !is_finite);
            let mut header = header.with(Flags::SCHEDULED, is_scheduled && order.is_none());
            (header.rate, header.tag) = (order.unwrap_or(step.lr), tag);
            if !is_scheduled {
                self.schemas.record_step_rate(step.table, step.lr);
            }
            headers.push(header);
            encodings.push(self.choose_encoding(&view, step, !is_taken)?);
        }
        let route = |part: usize| match &encodings[part] {
            Encoding::Merged(it, sorted, _) => {
                Routed(steps[part].table, headers[part], Rows::Keys(sorted.as_ref().unwrap_or(&it.distinct)))
            }
            Encoding::InBags(bags, _) => Routed(steps[part].table, headers[part], Rows::Bags(bags)),
        };
        let routed = Vec::from_iter((0..steps.len()).map(route));
        let fill = |chunk: &Chunk, batch: TableBatchMut| {
            inlined!(self.exec.kernels.run_at(chunk.header.format()), |format| encodings[chunk.part]
                .fill(chunk, format, batch.rows));
        };
        ShardedMutation::new(&view, kind, |shard| match results.get(shard) {
            Some(Some(_)) => Ok(vec![Frame::new(Header::BYTES)?]),
            _ => to_frames(kind, &routed, shard, fill),
        })
    }

    pub fn update(&self, parts: &[Gradients]) -> Result<()> {
        let steps = Step::of_parts(&self.exec, parts);
        let rates: Vec<f64> = steps.iter().map(|step| step.table.lr()).collect();
        let send = |results: &mut Results| {
            let mut steps = steps.clone();
            // New settings may have come with a new rate.
            for (step, _) in steps.iter_mut().zip(&rates).filter(|(step, lr)| step.table.lr() != **lr) {
                step.lr = step.table.lr();
            }
            merge(self.retry_log.submit(self.encode(steps, None, results)?)?, results)
        };
        self.with_current_settings(parts.iter().map(Gradients::table), send).map(drop)
    }

    /// A step that was left unfinished has used up its gradients, so the same call again finishes it.
    pub fn step(&self, tables: &[Arc<TableHandle>], keeps: bool) -> Result<()> {
        let result = self.with_current_settings(tables.iter().map(Arc::as_ref), |results| {
            use_pending(tables, keeps, |steps| {
                let mut names: Vec<String> = steps.iter().map(|step| step.table.name().into()).collect();
                names.sort_unstable();
                let is_empty = steps.iter().all(|step| step.batches.is_empty());
                let finished = is_empty.then(|| self.retry_log.finish_step(&names)).flatten();
                let submit = || self.retry_log.submit(self.encode(steps, None, results)?.for_step_of(names));
                merge(finished.unwrap_or_else(submit)?, results)
            })
        });
        if let Err(Error { status: Status::Incomplete, .. }) = result {
            discard_pending(tables)?;
        }
        result.map(drop)
    }

    /// Of this client's pending gradients, as the shards would get them.
    pub fn local_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
        pending_norm(&self.exec, tables, order).map(|norm| f64::from(norm as f32 * self.gradient_scale.abs()))
    }

    /// Of all the ranks' gradients together.
    pub fn group_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
        check_norm_order(order)?;
        let norms = self.with_current_settings(tables.iter().map(Arc::as_ref), |results| {
            let mutation = use_pending(tables, true, |steps| self.encode(steps, Some(order), results))?;
            merge(self.retry_log.submit(mutation)?, results)
        })?;
        let norms: Vec<f64> = norms.into_iter().map(f64::from_bits).collect();
        let norm = match order {
            _ if norms.iter().any(|norm| norm.is_nan()) => f64::NAN,
            f64::INFINITY => norms.into_iter().fold(0.0, f64::max),
            _ => norms.iter().map(|norm| norm.powf(order)).sum::<f64>().powf(order.recip()),
        };
        // Rounded as an embedded store's is.
        Ok(f64::from(norm as f32))
    }

    /// A shard rejects gradients that were packed for other settings. This then fetches the settings, and has
    /// `send` pack them again for the shards that have given no result yet.
    fn with_current_settings<'t>(
        &self,
        tables: impl Iterator<Item = &'t TableHandle> + Clone,
        mut send: impl FnMut(&mut Results) -> Result<()>,
    ) -> Result<Vec<u64>> {
        let (mut results, deadline) = (Results::new(), self.cluster.deadline());
        let revisions = || tables.clone().map(|table| table.schema().revision).collect::<Vec<_>>();
        // Settings may be stale on another rank or on a shard, so one attempt may show no change here.
        let mut was_in_vain = false;
        loop {
            let (before, sent) = (revisions(), send(&mut results));
            let is_partial = results.iter().any(Option::is_some);
            match sent {
                Ok(()) => return Ok(results.into_iter().flatten().collect()),
                Err(cause) if cause.status != Status::NotFound => return Err(cause),
                Err(_) if !was_in_vain && Instant::now() < deadline => {}
                Err(cause) => return Err(if is_partial { cause.part_way() } else { cause }),
            }
            match tables.clone().try_for_each(|table| self.schemas.configure(table, None)) {
                Err(cause) if is_partial && cause.status != Status::NotFound => return Err(cause.part_way()),
                fetched => fetched?,
            }
            was_in_vain = revisions() == before && self.cluster.rank().is_none();
        }
    }
}

/// Keeps each shard's first result, and fails if any has none yet.
fn merge(outcomes: ShardResults, results: &mut Results) -> Result<()> {
    results.resize(outcomes.len(), None);
    for (result, outcome) in results.iter_mut().zip(&outcomes) {
        *result = result.or(outcome.as_ref().ok().copied());
    }
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}

impl Encoding<'_> {
    #[inline(always)]
    fn fill(&self, chunk: &Chunk, format: Format, cells: &mut [u8]) {
        let (width, is_narrow) = (format.width, format.dtype != DType::F32);
        let mut wide = vec![0.0; if is_narrow { width } else { 0 }];
        for (row, cell) in chunk.rows.clone().zip(cells.chunks_exact_mut(format.bytes())) {
            match self {
                Self::InBags(bags, grads) => {
                    format.encode(grads[bags[chunk.shard].rows[row]], cell, Rounding::Nearest)
                }
                Self::Merged(routing, sorted, terms) => {
                    let sum = if is_narrow { &mut wide[..width] } else { bytemuck::cast_slice_mut(cell) };
                    routing.dedup.sum(sorted.as_ref().unwrap_or(&routing.distinct).first(row), terms, sum);
                    if is_narrow {
                        format.encode(&wide, cell, Rounding::Nearest);
                    }
                }
            }
        }
    }
}
