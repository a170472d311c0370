//! Steps. Whichever way gradients travel, each key's are summed in input order, as an embedded store sums them.

use std::ops::Range;
use std::sync::Arc;

use recore_common::trace::{Layer, Span};
use recore_common::{Error, Result, Status};
use recore_engine::{
    DType, Format, Gradients, Rounding, Step, TableHandle, Term, check_norm_order, discard_pending, terms_of,
    use_pending,
};
use recore_transfer::Frame;

use super::Client;
use super::change::{Change, Outcomes};
use super::pack::{Packed, Share};
use super::routing::{Bagged, Routing};
use crate::wire::{Flags, Head, Header, Kind, MAX_FRAME_BYTES, PieceMut};

/// One table's gradients.
enum Form<'a> {
    /// One for each distinct key, from each mention's gradient and weight.
    Merged(Arc<Routing>, Vec<Term<'a>>),
    /// As they came, for each shard; and the gradients of all the batches, one after another.
    Bagged(Vec<Bagged>, Vec<&'a [f32]>),
}

impl Client {
    /// `is_left_out` if the table will take none of them.
    fn form<'a>(&self, step: &Step<'a>, is_left_out: bool) -> Result<Form<'a>> {
        let (shards, width) = (self.shards().len(), step.table.width());
        let batches = if is_left_out { &[] } else { &step.batches[..] };
        let keys: Vec<_> = batches.iter().map(|batch| &batch.keys).collect();
        let kept = if let [only] = keys[..] { self.routings.take(only) } else { None };
        let routing =
            kept.map_or_else(|| Routing::new(&keys, shards, Some(step.table.salt())).map(Arc::new), Ok)?;
        let scale = self.options.gradient_scale.unwrap_or(1.0);

        // The form decides how several ranks' sums are rounded, so theirs must not depend on the shards.
        let spread = self.options.ranks.as_ref().map_or(shards, |seat| seat.size as usize);
        let bagged_rows: usize = keys.iter().map(|keys| Bagged::rows_of(keys, spread)).sum();
        if bagged_rows >= routing.keys.len() && !step.table.settings().needs_each_occurrence() {
            return Ok(Form::Merged(routing, terms_of(batches, scale)?));
        }
        let (mut bags, mut grads, mut mentions) = (Bagged::for_shards(shards), Vec::new(), 0);
        for batch in batches {
            batch.keys.for_each_term(0..batch.keys.rows(), batch.scale * scale, |at, row, weight| {
                routing
                    .shard(mentions + at)
                    .inspect(|&shard| bags[shard].push(batch.keys.ids[at], grads.len() + row, weight));
            });
            grads.extend((0..batch.keys.rows()).map(|row| batch.grads.row(row, width)));
            mentions += batch.keys.ids.len();
        }
        Ok(Form::Bagged(bags, grads))
    }

    fn is_finite(&self, step: &Step) -> Result<bool> {
        let scale = f64::from(self.options.gradient_scale.unwrap_or(1.0).abs());
        match &self.options.ranks {
            None if scale <= 1.0 => step.is_finite(&self.exec),
            // Only one shard would see that the ranks' sum is infinite, so none may come near it.
            ranks => {
                let size = ranks.as_ref().map_or(1, |seat| seat.size);
                Ok(step.bound * scale * f64::from(size) < f64::from(f32::MAX / 2.0))
            }
        }
    }

    /// `order` is for a norm, and makes it one. A shard that has given its result gets no pieces.
    fn encode(&self, mut steps: Vec<Step>, order: Option<f64>, results: &[Option<u64>]) -> Result<Change> {
        let _span = Span::child(Layer::Client, "pack");
        let kind = if order.is_some() { Kind::Norm } else { Kind::Update };
        // Gradients span too wide a range for float16.
        let dtype = if self.options.wire == DType::F32 { DType::F32 } else { DType::Bf16 };
        steps.sort_by_key(|step| step.table.name());
        let (mut heads, mut forms) = (Vec::new(), Vec::new());
        for step in &steps {
            step.table.check_alive()?;
            // Taken first, so that if the settings change meanwhile, the shards refuse what follows.
            let (tag, is_scheduled) = (step.table.tag(), step.table.lr() != step.table.schema().lr);
            let is_finite = self.is_finite(step)?;
            // A rank that is refused must still tell the others.
            let is_taken = match step.table.accepts_step(is_finite) {
                Err(_) if self.options.ranks.is_some() => false,
                is_taken => is_taken?,
            };
            let flags = Flags::default().with(Flags::NON_FINITE, !is_finite);
            let mut head =
                Head::new(step.table, flags.with(Flags::SCHEDULED, is_scheduled && order.is_none()), dtype);
            (head.rate, head.tag) = (order.unwrap_or(step.lr), tag);
            if !is_scheduled {
                self.note_rate(step.table, step.lr);
            }
            heads.push(head);
            forms.push(self.form(step, !is_taken)?);
        }
        let frames = |shard: usize| {
            if results[shard].is_some() {
                return Ok(vec![Frame::new(Header::BYTES)?]);
            }
            let share = |at: usize| match &forms[at] {
                Form::Merged(routing, _) => Share::of_slots(at, steps[at].table, heads[at], routing, shard),
                Form::Bagged(bags, _) => Share::of_bags(at, steps[at].table, heads[at], &bags[shard]),
            };
            let packed = Packed::new(kind, (0..forms.len()).map(share).collect(), MAX_FRAME_BYTES);
            packed.to_frames(|share, rows, piece| {
                self.exec.kernels.run_at(
                    heads[share.part].format(),
                    #[inline(always)]
                    |format| forms[share.part].fill(shard, rows, format, piece),
                );
            })
        };
        Ok(Change::new(kind, self.shards().map(frames).collect::<Result<_>>()?))
    }

    pub(super) fn take_steps(&self, parts: &[Gradients]) -> Result<()> {
        let (steps, tables) =
            (Step::of_parts(&self.exec, parts), Vec::from_iter(parts.iter().map(Gradients::table)));
        let rates: Vec<f64> = steps.iter().map(|step| step.table.lr()).collect();
        let send = |results: &mut [Option<u64>]| {
            let mut steps = steps.clone();
            // New settings may have come with a new rate.
            for (step, _) in steps.iter_mut().zip(&rates).filter(|(step, lr)| step.table.lr() != **lr) {
                step.lr = step.table.lr();
            }
            note(self.change_each(self.encode(steps, None, results)?)?, results)
        };
        self.with_current_settings(&tables, send).map(drop)
    }

    /// A step that was left unfinished has used up its gradients, so the same call again finishes it.
    pub(super) fn step_gathered(&self, tables: &[Arc<TableHandle>], keeps: bool) -> Result<()> {
        let send = |results: &mut [Option<u64>]| {
            use_pending(tables, keeps, |steps| {
                let mut names: Vec<String> = steps.iter().map(|step| step.table.name().into()).collect();
                names.sort_unstable();
                let is_empty = steps.iter().all(|step| step.batches.is_empty());
                let outcomes = match is_empty.then(|| self.finish_where(|it| it.step_of == names)).flatten() {
                    Some(outcomes) => outcomes,
                    None => self.change_each(self.encode(steps, None, results)?.for_step_of(names)),
                };
                note(outcomes?, results)
            })
        };
        let result = self.with_current_settings(&borrowed(tables), send);
        if let Err(Error { status: Status::Incomplete, .. }) = result {
            discard_pending(tables)?;
        }
        result.map(drop)
    }

    /// Of all the ranks' gradients together.
    pub(super) fn joint_norm(&self, tables: &[Arc<TableHandle>], order: f64) -> Result<f64> {
        check_norm_order(order)?;
        let norms = self.with_current_settings(&borrowed(tables), |results| {
            let change = use_pending(tables, true, |steps| self.encode(steps, Some(order), results))?;
            note(self.change_each(change)?, results)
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
}

fn borrowed(tables: &[Arc<TableHandle>]) -> Vec<&TableHandle> {
    tables.iter().map(|table| &**table).collect()
}

/// Keeps each shard's first result, and fails if any has none yet.
fn note(outcomes: Outcomes, results: &mut [Option<u64>]) -> Result<()> {
    for (result, outcome) in results.iter_mut().zip(&outcomes) {
        *result = result.or(outcome.as_ref().ok().copied());
    }
    outcomes.into_iter().try_for_each(|outcome| outcome.map(drop))
}

impl Form<'_> {
    #[inline(always)]
    fn fill(&self, shard: usize, rows: Range<usize>, format: Format, piece: PieceMut) {
        let (width, is_narrow) = (format.width, format.dtype != DType::F32);
        let mut wide = vec![0.0; if is_narrow { width } else { 0 }];
        for (row, cell) in rows.zip(piece.rows.chunks_exact_mut(format.bytes())) {
            match self {
                Self::Bagged(bags, grads) => {
                    format.encode(grads[bags[shard].rows[row]], cell, Rounding::Nearest)
                }
                Self::Merged(routing, terms) => {
                    let sum = if is_narrow { &mut wide[..width] } else { bytemuck::cast_slice_mut(cell) };
                    routing.dedup.as_ref().expect("equal keys share a slot").sum(
                        routing.first(row),
                        terms,
                        sum,
                    );
                    if is_narrow {
                        format.encode(&wide, cell, Rounding::Nearest);
                    }
                }
            }
        }
    }
}
