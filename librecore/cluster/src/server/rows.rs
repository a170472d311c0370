//! Turns pieces into the engine's calls.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytemuck::cast_slice_mut;
use recore_common::trace::{self, Span};
use recore_common::{Error, Result, Status, bail, error, require};
use recore_engine::{
    Backend, Bags, DType, Format, Gradients, Keys, Lookup, Matrix, MatrixMut, Missing, Mutation, NonFinite,
    Pooling, Rounding, Schema, SchemaEdit, Step, TableHandle, Write, table_replaced,
};

use super::ledger::Request;
use super::shard::Shard;
use crate::wire::{self, Alter, Answer, Flags, Kind, Piece, Pieces, decode_rows};

/// A piece, with its table.
struct Part<'a> {
    table: Arc<TableHandle>,
    piece: Piece<'a>,
}

impl<'a> Part<'a> {
    /// How gradients are packed depends on the settings, so they must be for the current ones.
    fn new(shard: &Shard, kind: Kind, piece: Piece<'a>) -> Result<Self> {
        let (table, head) = (shard.table(piece.table)?, piece.head);
        let is_gradient = matches!(kind, Kind::Update | Kind::Norm);
        let is_its_tag = [0, table.tag()].contains(&head.tag) || !is_gradient && head.tag == table.identity();
        let state_fits = !head.flags.has(Flags::STATE) || table.state_width() == head.state_width as usize;
        if !(is_its_tag && state_fits && table.width() == head.width as usize) {
            return Err(table_replaced(piece.table));
        }
        Ok(Self { table, piece })
    }

    fn has(&self, flag: Flags) -> bool {
        self.piece.head.flags.has(flag)
    }

    fn keys(&self) -> Result<Keys<'a>> {
        let Piece { keys, offsets, weights, .. } = self.piece;
        let weights = self.has(Flags::WEIGHTS).then(|| weights.into());
        let bags =
            self.has(Flags::BAGS).then(|| Bags { offsets: offsets.into(), weights, pooling: Pooling::Sum });
        Keys::new(keys, bags, None)
    }

    fn shape(&self) -> (usize, usize) {
        (self.piece.head.rows as usize, self.table.width())
    }

    fn state_shape(&self) -> (usize, usize) {
        (self.piece.head.rows as usize, self.piece.head.state_width as usize)
    }

    fn lookup<'o>(
        &self,
        rows: &'o mut [f32],
        state: &'o mut [u8],
        found: &'o mut [u8],
    ) -> Result<Lookup<'a, 'o>> {
        let missing = if self.has(Flags::ZEROS) { Missing::Zeros } else { Missing::Initial };
        let out = MatrixMut::new("out", rows, self.shape())?;
        let mut lookup = Lookup::new(self.table.clone(), self.keys()?, missing, out)?;
        if self.has(Flags::STATE) {
            lookup =
                lookup.with_state(MatrixMut::new("state", cast_slice_mut(state), self.state_shape())?)?;
        }
        if self.has(Flags::FOUND) { lookup.with_found(found) } else { Ok(lookup) }
    }
}

/// Gives the number of keys.
pub fn describe<'a>(shard: &Shard, span: &mut Span, pieces: impl Iterator<Item = Piece<'a>>) -> usize {
    let describe = |piece: Piece| {
        span.describe(|it| {
            let part =
                shard.table(piece.table).map(|table| table.part(piece.keys.len(), piece.head.rows as usize));
            it.tables.extend(part.map(|part| trace::TableAccess {
                sample: trace::TableAccess::sample_of(piece.keys, 8),
                ..part
            }));
        });
        piece.keys.len()
    };
    pieces.map(describe).sum()
}

/// Answers a request that changes nothing. Float32 rows go straight into the reply, which `is_shared` if the client reads it in place.
pub fn read(
    shard: &Shard,
    kind: Kind,
    pieces: Vec<Piece>,
    mut answers: Vec<Answer<&mut [u8]>>,
    is_shared: bool,
) -> Result<()> {
    shard.check_consistent()?;
    let parts = pieces.into_iter().map(|piece| Part::new(shard, kind, piece)).collect::<Result<Vec<_>>>()?;
    let mut pairs = parts.iter().zip(&mut answers);
    match kind {
        Kind::Contains => {
            pairs.try_for_each(|(it, answer)| shard.store.contains(&it.table, it.piece.keys, answer.found))
        }
        Kind::Prefetch => pairs.try_for_each(|(it, _)| shard.store.prefetch(&it.table, it.piece.keys)),
        _ => look_up(shard, &parts, &mut answers, is_shared),
    }
}

fn look_up(shard: &Shard, parts: &[Part], answers: &mut [Answer<&mut [u8]>], is_shared: bool) -> Result<()> {
    let is_narrow = |part: &Part| part.piece.head.format().dtype != DType::F32;
    let widened = |part: &Part| is_narrow(part).then(|| vec![0.0; part.shape().0 * part.shape().1]);
    let mut wide: Vec<Option<Vec<f32>>> = parts.iter().map(widened).collect();
    let lookups = parts.iter().zip(&mut *answers).zip(&mut wide).map(|((part, answer), wide)| {
        let Answer { rows, state, found } = answer;
        let mut lookup =
            part.lookup(wide.as_deref_mut().unwrap_or_else(|| cast_slice_mut(rows)), state, found)?;
        lookup.is_for_another_core = is_shared && !is_narrow(part);
        lookup.is_scan = part.has(Flags::LOOK);
        Ok(lookup)
    });
    let lookups = lookups.collect::<Result<_>>()?;
    shard.store.lookup(lookups)?;
    for ((part, answer), wide) in parts.iter().zip(answers).zip(wide) {
        let Some(wide) = wide else { continue };
        shard.store.exec().kernels.run_at(
            Format::new(part.piece.head.format().dtype, wide.len()),
            #[inline(always)]
            |format| format.encode(&wide, answer.rows, Rounding::Nearest),
        );
    }
    Ok(())
}

/// Applies one session's change, or those of all the ranks of a group as one.
pub fn change(shard: &Shard, requests: &[Request]) -> Result<u64> {
    requests.iter().try_for_each(|request| shard.check_epoch(request.epoch))?;
    match requests[0].kind {
        Kind::Norm => shard.check_consistent().and_then(|()| apply(shard, requests)),
        Kind::Alter => {
            let asked = wire::from_json(&requests[0].body.json()?)?;
            let is_drop = matches!(asked, Alter::DropTable { .. });
            let is_void = |result: &Result<u64>| is_refusal(result) || is_drop && *result == Ok(0);
            shard.change(|| alter(shard, requests[0].client, asked), is_void)
        }
        _ => {
            let is_void = |result: &Result<u64>| {
                is_refusal(result) || matches!(result, Err(Error { status: Status::OutOfMemory, .. }))
            };
            shard.change(|| apply(shard, requests), is_void)
        }
    }
}

/// Whether a call that ended so is sure to have changed nothing.
fn is_refusal(result: &Result<u64>) -> bool {
    use Status::*;
    matches!(result, Err(Error { status: InvalidArgument | NotFound | AlreadyExists | NonFinite, .. }))
}

fn apply(shard: &Shard, requests: &[Request]) -> Result<u64> {
    let kind = requests[0].kind;
    let (mut parts, mut named) = (Vec::new(), Vec::new());
    for request in requests {
        let first = parts.len();
        for piece in request.body.frames()?.iter().flat_map(|frame| Pieces::of(request.kind, frame)) {
            parts.push(Part::new(shard, request.kind, piece?)?);
        }
        let mut tables: Vec<&str> = parts[first..].iter().map(|part| part.piece.table).collect();
        tables.sort_unstable();
        tables.dedup();
        named.push((request.kind, tables));
    }
    if let Some(rank) = named.iter().position(|call| *call != named[0]) {
        bail!(
            InvalidArgument,
            "the ranks must make the same calls, but rank 0 made {:?} and rank {rank} {:?}",
            named[0],
            named[rank]
        );
    }
    // A group's step counts as its first rank's.
    if kind != Kind::Norm {
        shard.writers.record(requests[0].client, named[0].1.iter().copied());
    }
    if kind == Kind::Delete {
        return delete(shard, &parts);
    }
    let kernels = shard.store.exec().kernels;
    let rows = parts
        .iter()
        .map(|Part { piece, .. }| decode_rows(kernels, piece.head.format(), piece.rows))
        .collect::<Result<Vec<_>>>()?;
    let matrices = parts
        .iter()
        .zip(&rows)
        .map(|(part, rows)| Ok((part, Matrix::new("rows", rows, None, part.shape())?)));
    let parts = matrices.collect::<Result<Vec<_>>>()?;
    match kind {
        Kind::Write => write(shard, parts).map(|()| 0),
        Kind::Update => update(shard, parts).map(|()| 0),
        _ => norm(shard, parts).map(f64::to_bits),
    }
}

fn delete(shard: &Shard, parts: &[Part]) -> Result<u64> {
    let Some(first) = parts.first() else { return Ok(0) };
    require!(parts.iter().all(|part| part.piece.table == first.piece.table), "a deletion has one table");
    shard
        .store
        .apply(Mutation::Delete(
            &first.table,
            &parts.iter().map(|part| part.piece.keys).collect::<Vec<_>>().concat(),
        ))
        .map(|it| it.count)
}

fn write<'a>(shard: &Shard, parts: Vec<(&Part<'a>, Matrix<'a>)>) -> Result<()> {
    let write = |(part, rows): (&Part<'a>, Matrix<'a>)| {
        let state =
            part.has(Flags::STATE).then(|| Matrix::new("state", part.piece.state, None, part.state_shape()));
        Write::new(part.table.clone(), part.keys()?, rows, state.transpose()?)
    };
    shard.store.apply(Mutation::Write(parts.into_iter().map(write).collect::<Result<_>>()?)).map(drop)
}

/// Every shard hears of a gradient that is not finite, whichever has its key, so all do the same about it.
fn update<'a>(shard: &Shard, parts: Vec<(&Part<'a>, Matrix<'a>)>) -> Result<()> {
    let mut steps = BTreeMap::new();
    for (part, _) in &parts {
        let (.., is_finite) = steps.entry(part.piece.table).or_insert((&part.table, part.piece.head, true));
        *is_finite &= !part.has(Flags::NON_FINITE);
    }
    steps.values().try_for_each(|&(table, _, is_finite)| table.accepts_step(is_finite).map(drop))?;
    let is_skipped = |name: &str| !steps[name].2 && steps[name].0.settings().nonfinite == NonFinite::Skip;
    let taken = parts.into_iter().filter(|(part, _)| !is_skipped(part.piece.table)).map(|(part, grads)| {
        Gradients::new(part.table.clone(), part.keys()?, grads)?.at_rate(steps[part.piece.table].1.rate)
    });
    shard.store.apply(Mutation::Update(taken.collect::<Result<_>>()?))?;
    steps.iter().try_for_each(|(name, &(table, head, _))| match is_skipped(name) {
        true => shard.store.apply(Mutation::SkipStep(table)).map(drop),
        false if head.flags.has(Flags::SCHEDULED) || head.rate == table.lr() => Ok(()),
        false => shard.store.apply(Mutation::SetRate(table, head.rate)).map(drop),
    })
}

fn norm<'a>(shard: &Shard, parts: Vec<(&Part<'a>, Matrix<'a>)>) -> Result<f64> {
    if parts.iter().any(|(part, _)| part.has(Flags::NON_FINITE)) {
        return Ok(f64::NAN);
    }
    let order = parts.first().map_or(1.0, |(part, _)| part.piece.head.rate);
    let gradients =
        parts.into_iter().map(|(part, grads)| Gradients::new(part.table.clone(), part.keys()?, grads));
    let gradients = gradients.collect::<Result<Vec<_>>>()?;
    Step::norm(shard.store.exec(), &Step::of_parts(shard.store.exec(), &gradients), order)
}

/// Shard 0 gets a table's creation, configuration or removal first, and settles any race. The others only follow.
fn alter(shard: &Shard, client: u64, alter: Alter) -> Result<u64> {
    let (store, follows) = (&shard.store, shard.notes().place().index > 0);
    match alter {
        Alter::CreateTable { name, width, settings, inherits, exist_ok } => {
            let mut schema = Schema::from(settings);
            schema.inherits = inherits;
            let create = |exist_ok| store.create_table(&name, width, schema, exist_ok);
            match create(exist_ok || follows) {
                Err(Error { status: Status::AlreadyExists, .. }) if follows => {
                    store.apply(Mutation::DropTable(&name)).and_then(|_| create(false))
                }
                result => result,
            }?;
        }
        Alter::Configure { name, schema } => {
            let edit = SchemaEdit::Revision { schema, is_follower: follows };
            match shard
                .table(&name)
                .and_then(|table| store.apply(Mutation::Configure(&table, edit)).map(drop))
            {
                // The others will not hear of this, so it must not count as applied.
                Err(Error { status: Status::NotFound, message: why }) if !follows => {
                    Err(error!(AlreadyExists, "{why}"))
                }
                result => result,
            }?
        }
        Alter::DropTable { name } => {
            shard.writers.forget(&name);
            let existed = store.apply(Mutation::DropTable(&name))?.count > 0;
            existed.then(|| shard.watchers.end_all());
            return Ok(existed.into());
        }
        Alter::Clear { name } => {
            store.apply(Mutation::Clear(&*shard.table(&name)?))?;
            shard.writers.record(client, [name.as_str()]);
        }
        Alter::SetSteps { name, steps } => {
            store.apply(Mutation::SetSteps(&*shard.table(&name)?, steps)).map(drop)?
        }
    }
    Ok(0)
}
