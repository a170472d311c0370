//! Requests, buffered in bounded memory until all their frames have arrived.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use recore_common::{Error, Result, bail};
use recore_transfer::Frame;

use crate::wire::{Header, Kind, MAX_FRAME_BYTES, MAX_JSON_BYTES, TableBatch, malformed};

/// All requests together hold at most this many of the largest calls, beside their own `FREE_BYTES`.
const LARGEST_CALLS: u64 = 8;
const FREE_BYTES: u64 = 4 * MAX_FRAME_BYTES as u64;

/// What even the shortest frame takes.
const LEAST_BYTES: usize = 4096;

pub struct RequestBudget {
    pub(super) max_call_bytes: u64,
    charged: AtomicU64,
}

impl RequestBudget {
    pub fn new(max_call_bytes: u64) -> Arc<Self> {
        Arc::new(Self { max_call_bytes, charged: 0.into() })
    }
}

/// One request's or reply's share of the budget.
pub struct Charge {
    budget: Arc<RequestBudget>,
    bytes: u64,
}

impl Charge {
    pub(super) fn new(budget: &Arc<RequestBudget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    fn shared_bytes(&self) -> u64 {
        self.bytes.saturating_sub(FREE_BYTES)
    }

    /// Fails if the request, or all of them together, have grown too large.
    pub fn add(&mut self, bytes: usize) -> Result<()> {
        let (before, most) = (self.shared_bytes(), self.budget.max_call_bytes);
        self.bytes += bytes as u64;
        let more = self.shared_bytes() - before;
        let others = if more > 0 { self.budget.charged.fetch_add(more, Relaxed) } else { 0 };
        if self.bytes > most.saturating_add(LEAST_BYTES as u64) {
            bail!(OutOfMemory, "a call may bring at most {most} bytes; send smaller batches");
        }
        if others > most.saturating_mul(LARGEST_CALLS) {
            bail!(OutOfMemory, "too many large calls are arriving at once; try again");
        }
        Ok(())
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        if self.shared_bytes() > 0 {
            self.budget.charged.fetch_sub(self.shared_bytes(), Relaxed);
        }
    }
}

/// A request's frames, or why they were dropped.
pub struct Body(Result<(Vec<Frame>, Charge)>);

impl Body {
    pub fn new(budget: &Arc<RequestBudget>) -> Self {
        Self(Ok((Vec::new(), Charge::new(budget))))
    }

    pub fn push(&mut self, frame: Frame) {
        let Ok((frames, charge)) = &mut self.0 else { return };
        match charge.add(frame.len().max(if frames.is_empty() { 0 } else { LEAST_BYTES })) {
            Ok(()) => frames.push(frame),
            Err(cause) => self.0 = Err(cause),
        }
    }

    pub fn frames(&self) -> Result<&[Frame]> {
        self.0.as_ref().map(|(frames, _)| &frames[..]).map_err(Error::clone)
    }

    /// The frames' bodies, joined.
    pub fn joined(&self) -> Result<Vec<u8>> {
        let bodies: Vec<_> = self.frames()?.iter().map(|frame| &frame[Header::BYTES..]).collect();
        if bodies.iter().map(|body| body.len()).sum::<usize>() > MAX_JSON_BYTES {
            return Err(malformed("length"));
        }
        Ok(bodies.concat())
    }

    /// Empty if the frames were dropped.
    pub fn batches(&self, kind: Kind) -> impl Iterator<Item = Result<TableBatch<'_>>> {
        let frames = self.frames().ok().filter(|_| kind != Kind::Ddl).unwrap_or_default();
        frames.iter().flat_map(move |frame| TableBatch::all(kind, frame))
    }
}

pub struct MutationRequest {
    /// That of its connection.
    pub epoch: u64,
    pub map_epoch: Option<u64>,
    pub client: u64,
    pub session: u64,
    pub sequence: u64,
    pub attempt: u32,
    pub kind: Kind,
    pub body: Body,
}
