//! Messages, cut into fragments that pass through two rings of registered buffers.
//!
//! They have a queue pair of their own, which keeps them in order and out from behind transfers. A sender
//! that outruns the receiver's ring is held back by the adapters, and nothing is lost.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::sync::Arc;

use recore_common::{Result, bail};

use super::verbs::abi::{IBV_ACCESS_LOCAL_WRITE, ibv_wc};
use super::verbs::{Device, Opcode, QueuePair, RegisteredBuffer, WorkRequest};
use crate::net::MAX_MESSAGE_BYTES;

const FRAGMENT: usize = 16 << 10;
pub const SEND_SLOTS: u32 = 16;
pub const RECEIVE_SLOTS: u32 = 32;

/// The ids of requests. A transfer's is the number of its queue pair.
pub const SENT: u64 = u64::MAX;
pub const RECEIVED: u64 = u64::MAX - 1;

/// A fragment's immediate data says whether it ends a message.
const MORE: u32 = 0;
const LAST: u32 = 1;

pub struct Messages {
    // Dropped before the rings.
    pub(super) pair: QueuePair,
    outgoing: Ring,
    incoming: Ring,
    waiting: VecDeque<Vec<u8>>,
    /// How much of the first that waits has been posted.
    posted_bytes: usize,
    /// The length of each chain in flight.
    chains: VecDeque<usize>,
    arriving: Vec<u8>,
}

impl Messages {
    pub fn new(device: &Arc<Device>, pair: QueuePair) -> Result<Self> {
        let (outgoing, incoming) = (Ring::new(device, SEND_SLOTS)?, Ring::new(device, RECEIVE_SLOTS)?);
        let (waiting, chains, arriving) = Default::default();
        let mut messages = Self { pair, outgoing, incoming, waiting, posted_bytes: 0, chains, arriving };
        (0..RECEIVE_SLOTS).try_for_each(|_| messages.post_receive())?;
        Ok(messages)
    }

    pub fn send(&mut self, message: Vec<u8>) -> Result<()> {
        self.waiting.push_back(message);
        self.post()
    }

    /// Posts as many fragments as there are free slots.
    pub fn post(&mut self) -> Result<()> {
        let (mut chain, free) = (Vec::new(), SEND_SLOTS as usize - self.chains.iter().sum::<usize>());
        while let Some(message) = self.waiting.front().filter(|_| chain.len() < free) {
            let rest = &message[self.posted_bytes..];
            let (slot, is_last) = (self.outgoing.advance(rest.len().min(FRAGMENT)), rest.len() <= FRAGMENT);
            self.outgoing.buffer.write(slot.start, &rest[..slot.len()]);
            self.posted_bytes += slot.len();
            if is_last {
                self.waiting.pop_front();
                self.posted_bytes = 0;
            }
            let operation = Opcode::Send { immediate: if is_last { LAST } else { MORE } };
            chain.push(WorkRequest { operation, local: self.outgoing.buffer.sge(slot) });
        }
        if !chain.is_empty() {
            self.chains.push_back(chain.len());
        }
        self.pair.post(SENT, &chain)
    }

    pub fn sent(&mut self) {
        self.chains.pop_front();
    }

    /// Takes a fragment, and returns the message if it is now complete.
    pub fn received(&mut self, completion: &ibv_wc) -> Result<Option<Vec<u8>>> {
        let len = completion.byte_len as usize;
        if len > FRAGMENT || self.arriving.len() + len > MAX_MESSAGE_BYTES {
            bail!(Disconnected, "the peer sent a message of over {MAX_MESSAGE_BYTES} bytes");
        }
        // The whole ring is always posted, so the slot that has been filled is the next to post.
        self.incoming.buffer.append_to(&mut self.arriving, self.incoming.next(len));
        self.post_receive()?;
        Ok((u32::from_be(completion.imm_data) == LAST).then(|| mem::take(&mut self.arriving)))
    }

    fn post_receive(&mut self) -> Result<()> {
        let slot = self.incoming.advance(FRAGMENT);
        self.pair.post_receive(RECEIVED, self.incoming.buffer.sge(slot))
    }
}

/// Slots for fragments. A queue pair completes its requests in order, so they are used in turn.
struct Ring {
    buffer: RegisteredBuffer,
    len: usize,
    position: usize,
}

impl Ring {
    fn new(device: &Arc<Device>, slots: u32) -> Result<Self> {
        let len = slots as usize * FRAGMENT;
        Ok(Self { buffer: RegisteredBuffer::new(device, len, IBV_ACCESS_LOCAL_WRITE)?, len, position: 0 })
    }

    /// The first bytes of the next slot.
    fn next(&self, bytes: usize) -> Range<usize> {
        self.position..self.position + bytes
    }

    fn advance(&mut self, bytes: usize) -> Range<usize> {
        let slot = self.next(bytes);
        self.position = (self.position + FRAGMENT) % self.len;
        slot
    }
}
