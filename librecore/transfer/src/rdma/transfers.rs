//! Transfers, cut into chains of requests and spread over a connection's queue pairs.
//!
//! A transfer is shared by its chains in flight, and by the waiting list while it has more to post. A queue
//! drops a chain only when that has completed or the queue pair is destroyed. So whoever holds the last
//! reference knows that the adapter has finished with the transfer's memory.

use std::collections::VecDeque;
use std::sync::Arc;

use recore_common::{Error, Result};

use super::verbs::abi::ibv_sge;
use super::verbs::{Opcode, QueuePair, RemoteRegion, WorkRequest, iova};
use crate::memory::{Direction, Transfer};

/// The most bytes in a chain, so that a large transfer spreads over the queues.
pub const CHUNK: u32 = 256 << 10;
/// The most requests in a chain. It costs one doorbell and one completion.
const LONGEST_CHAIN: usize = 64;
/// A queue takes no more once it has this many bytes in flight. After a lost packet, all are sent again.
const MAX_BYTES_IN_FLIGHT: u64 = 1 << 20;

pub struct Transfers {
    queues: Vec<SendQueue>,
    depth: usize,
    chunk: u32,
    waiting: VecDeque<PendingTransfer>,
}

struct SendQueue {
    // Dropped before the chains.
    pair: QueuePair,
    chains: VecDeque<Chain>,
    requests: usize,
    bytes: u64,
}

struct Chain {
    transfer: Arc<Transfer>,
    requests: usize,
    bytes: u64,
}

/// A transfer, and how far it has been posted.
struct PendingTransfer {
    transfer: Arc<Transfer>,
    local_key: u32,
    remote: RemoteRegion,
    extent: usize,
    offset: u64,
}

impl Transfers {
    pub fn new(pairs: Vec<QueuePair>, depth: u32, chunk: u32) -> Self {
        let queues =
            pairs.into_iter().map(|pair| SendQueue { pair, chains: VecDeque::new(), requests: 0, bytes: 0 });
        Self { queues: queues.collect(), depth: depth as usize, chunk, waiting: VecDeque::new() }
    }

    pub fn pairs(&self) -> impl Iterator<Item = &QueuePair> {
        self.queues.iter().map(|queue| &queue.pair)
    }

    pub fn start(&mut self, transfer: Transfer, local_key: u32, remote: RemoteRegion) -> Result<()> {
        let transfer = Arc::new(transfer);
        self.waiting.push_back(PendingTransfer { transfer, local_key, remote, extent: 0, offset: 0 });
        self.post()
    }

    /// Posts as much as fits, each chain to the queue with the least to do.
    pub fn post(&mut self) -> Result<()> {
        // Two chains fit in a queue, so that it works on one while the other is replaced.
        let longest = (self.depth / 2).clamp(1, LONGEST_CHAIN);
        let is_open =
            |queue: &SendQueue| queue.requests + longest <= self.depth && queue.bytes < MAX_BYTES_IN_FLIGHT;
        while let Some(pending) = self.waiting.front_mut() {
            let open = self.queues.iter_mut().zip(0..).filter(|(queue, _)| is_open(queue));
            let Some((queue, number)) = open.min_by_key(|(queue, _)| queue.bytes) else { break };
            let requests = pending.next_chain(longest, self.chunk);
            let bytes = requests.iter().map(|request| u64::from(request.local.length)).sum();
            // Before posting, which may fail part-way.
            queue.chains.push_back(Chain {
                transfer: pending.transfer.clone(),
                requests: requests.len(),
                bytes,
            });
            queue.requests += requests.len();
            queue.bytes += bytes;
            if pending.extent == pending.transfer.extents.len() {
                self.waiting.pop_front();
            }
            queue.pair.post(number, &requests)?;
        }
        Ok(())
    }

    /// The queue's oldest chain has succeeded. Returns its transfer, if that is now complete.
    pub fn retire(&mut self, queue: u64) -> Option<Transfer> {
        let queue = &mut self.queues[queue as usize];
        let chain = queue.chains.pop_front().expect("only a posted chain completes");
        queue.requests -= chain.requests;
        queue.bytes -= chain.bytes;
        Arc::into_inner(chain.transfer)
    }

    /// Destroys the queue pairs, and fails every transfer.
    pub fn abort(self, cause: &Error) {
        let posted = self.queues.iter().flat_map(|queue| &queue.chains).map(|chain| &chain.transfer);
        for transfer in posted.chain(self.waiting.iter().map(|pending| &pending.transfer)) {
            transfer.outcome.set(Err(cause.clone()));
        }
    }
}

impl PendingTransfer {
    fn next_chain(&mut self, most_requests: usize, mut bytes_left: u32) -> Vec<WorkRequest> {
        let Transfer { direction, local, extents, .. } = &*self.transfer;
        let mut chain = Vec::with_capacity(most_requests.min(extents.len() - self.extent));
        while let Some(extent) =
            extents.get(self.extent).filter(|_| bytes_left > 0 && chain.len() < most_requests)
        {
            let length = (extent.len - self.offset).min(bytes_left.into()) as u32;
            // The address comes from the peer, whose adapter will check the sum.
            let address = self.remote.address.wrapping_add(extent.remote + self.offset);
            let operation = match direction {
                Direction::Read => Opcode::Read { address, key: self.remote.key },
                Direction::Write => Opcode::Write { address, key: self.remote.key },
            };
            let addr = iova(local) + extent.local + self.offset;
            chain.push(WorkRequest { operation, local: ibv_sge { addr, length, lkey: self.local_key } });
            bytes_left -= length;
            self.offset += u64::from(length);
            if self.offset == extent.len {
                (self.extent, self.offset) = (self.extent + 1, 0);
            }
        }
        chain
    }
}
