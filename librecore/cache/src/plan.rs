//! A batch's keys as slots on the GPU, and finding the plan that was made for a call.

use std::collections::VecDeque;
use std::sync::Arc;

use recore_common::{Result, Workers, require};
use recore_copy::gpu::Event;
use recore_engine::{Keys, Missing, Pooling, TableHandle, checked_stride};

use crate::buffers::Buffer;
use crate::kernels::{self, HAS_PADDING, MEAN, MISSING_ZEROS};
use crate::layout::Layout;

/// The keys that one thread takes at a time.
pub const RUN_KEYS: usize = 8192;

/// A prefetched plan that this many later ones have passed will not be read.
const MAX_AHEAD: u64 = 256;
/// How many plans wait for their gradients, while there are any.
const MAX_READ: usize = 16;

/// A part's arrays that the kernels use. Any that is empty may be anywhere.
#[derive(Clone, Copy, Default)]
pub struct Buffers {
    /// The results or gradients, on the GPU: their address, the floats there, and those from one row to the next.
    pub rows: (usize, usize, Option<usize>),
    /// The address and number of any weights that are on the GPU.
    pub weights: Option<(usize, usize)>,
}

/// One table's part of a call. Its keys and offsets are on the host.
pub struct Part<'a> {
    pub(crate) table: &'a Arc<TableHandle>,
    pub(crate) keys: Keys<'a>,
    missing: Missing,
    rows: usize,
    stride: usize,
    weights: usize,
}

impl<'a> Part<'a> {
    /// For a prefetch.
    pub fn of_keys(table: &'a Arc<TableHandle>, keys: Keys<'a>) -> Self {
        Self { table, keys, missing: Missing::Initial, rows: 0, stride: 0, weights: 0 }
    }

    /// Errors call the rows `what`.
    ///
    /// # Safety
    /// The buffers are in the memory of the cache's GPU, and valid until the call's stream has passed it.
    #[allow(unsafe_code)]
    pub unsafe fn with_buffers(self, what: &str, buffers: Buffers, missing: Missing) -> Result<Self> {
        let ((rows, len, stride), count) = (buffers.rows, self.keys.ids.len());
        let (weights, weight_count) = buffers.weights.unwrap_or((0, count));
        require!(weight_count == count, "there are {weight_count} weights for {count} keys; give one a key");
        let stride = checked_stride(what, len, stride, self.keys.rows(), self.table.width())?;
        Ok(Self { missing, rows, stride, weights, ..self })
    }

    pub(crate) fn offsets(&self) -> Option<&[i64]> {
        self.keys.bags.as_ref().map(|bags| &*bags.offsets)
    }

    pub(crate) fn host_weights(&self) -> Option<&[f32]> {
        self.keys.bags.as_ref().and_then(|bags| bags.weights.as_deref())
    }
}

pub struct PlannedPart {
    pub table: usize,
    /// A copy, in runs of `RUN_KEYS`.
    pub keys: Vec<Box<[u64]>>,
    pub offsets: Option<Vec<i64>>,
    pub padding: Option<u64>,
    /// Where its slots and offsets start in the plan's buffer, in words.
    pub first_slot: usize,
    pub first_offset: usize,
}

impl PlannedPart {
    pub fn key_count(&self) -> usize {
        self.keys.iter().map(|run| run.len()).sum()
    }
}

/// While it lives, its rows stay in their slots, unless the cache gets another layout.
pub struct Plan {
    pub number: u64,
    pub layout: Arc<Layout>,
    pub parts: Vec<PlannedPart>,
    /// No fewer than its distinct keys.
    pub distinct: usize,
    /// Its keys, repeats included, whose rows had to be fetched.
    pub misses: usize,
    pub is_prefetched: bool,
    pub buffer: Buffer,
    /// Once that buffer and the rows are on the GPU.
    pub ready: Event,
}

impl Plan {
    /// `tables` has the number of each part's.
    pub fn is_for(&self, workers: &Workers, tables: &[usize], parts: &[Part]) -> bool {
        let has_shape = |(own, part): (&PlannedPart, &Part)| {
            (own.key_count(), own.padding) == (part.keys.ids.len(), part.keys.padding)
                && own.keys.first().is_none_or(|run| **run == part.keys.ids[..run.len()])
                && own.offsets.as_deref() == part.offsets()
        };
        if !(self.tables().eq(tables.iter().copied()) && self.parts.iter().zip(parts).all(has_shape)) {
            return false;
        }
        let runs = self
            .parts
            .iter()
            .zip(parts)
            .flat_map(|(own, it)| own.keys.iter().zip(it.keys.ids.chunks(RUN_KEYS)).skip(1));
        let runs = Vec::from_iter(runs);
        !workers.map(runs.len() * RUN_KEYS / 64, runs, |(own, given)| **own == *given).contains(&false)
    }

    fn tables(&self) -> impl Iterator<Item = usize> {
        self.parts.iter().map(|part| part.table)
    }

    /// As the kernels take part number `at`, with a team for its columns.
    pub fn describe(&self, at: usize, part: &Part) -> kernels::Part {
        let (own, word) = (&self.parts[at], |number: usize| self.buffer.address() + 4 * number);
        let shape = self.layout.tables[own.table].shape;
        let is_mean = part.keys.bags.as_ref().is_some_and(|bags| bags.pooling == Pooling::Mean);
        let flags = [
            (MEAN, is_mean),
            (MISSING_ZEROS, part.missing == Missing::Zeros),
            (HAS_PADDING, own.padding.is_some()),
        ];
        kernels::Part {
            slots: word(own.first_slot),
            offsets: own.offsets.as_ref().map_or(0, |_| word(own.first_offset)),
            weights: part.weights,
            rows: part.rows,
            stride: part.stride,
            shape,
            row_count: part.keys.rows() as u32,
            flags: flags.iter().map(|&(flag, is_set)| flag * u32::from(is_set)).sum(),
            shift: shape.team_shift(),
            scale: 1.0,
            ..kernels::Part::default()
        }
    }
}

/// The plans that a later call may want. Dropping one only makes that call plan again.
#[derive(Default)]
pub struct KeptPlans {
    /// Those that have been prefetched, and those that have been read and may get gradients. The oldest are first.
    ahead: VecDeque<Arc<Plan>>,
    read: VecDeque<Arc<Plan>>,
    pub reads_since_gradients: usize,
}

impl KeptPlans {
    /// In the order in which to try them.
    pub fn candidates(&self, for_gradients: bool) -> Vec<Arc<Plan>> {
        if for_gradients { self.read.iter().rev().cloned().collect() } else { self.ahead.clone().into() }
    }

    pub fn add_prefetched(&mut self, plan: Arc<Plan>) {
        self.ahead.retain(|older| plan.number - older.number < MAX_AHEAD);
        self.ahead.push_back(plan);
    }

    /// The batches of the same tables that were prefetched before it have been skipped.
    pub fn after_read(&mut self, plan: &Arc<Plan>) {
        if plan.is_prefetched {
            self.ahead.retain(|other| other.number > plan.number || !other.tables().eq(plan.tables()));
        }
        self.reads_since_gradients += 1;
        let room = if self.reads_since_gradients <= MAX_READ { MAX_READ } else { 1 };
        self.read.drain(..self.read.len().saturating_sub(room - 1));
        self.read.retain(|older| plan.number < older.number + 2 * MAX_READ as u64);
        self.read.push_back(plan.clone());
    }

    pub fn after_gradients(&mut self, plan: &Arc<Plan>) {
        self.read.retain(|other| !Arc::ptr_eq(other, plan));
        self.reads_since_gradients = 0;
    }

    /// After a step, the other reads before it are unlikely to get gradients.
    pub fn clear_read(&mut self) {
        self.read.clear();
    }

    pub fn clear(&mut self) {
        self.ahead.clear();
        self.read.clear();
    }
}
