//! Proof that a path carries data. Queue pairs connect without a packet being sent, so that proves nothing.

use std::sync::Arc;

use recore_common::{Result, bail};
use serde::{Deserialize, Serialize};

use super::verbs::abi::*;
use super::verbs::{CompletionQueue, Device, Opcode, QueuePair, RegisteredBuffer, RemoteRegion, WorkRequest};

/// The largest packet, so that a switch with a smaller MTU shows.
const BYTES: usize = 4096;

/// Where a side's probe is, and the word that fills it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProbeTarget {
    remote: RemoteRegion,
    word: u32,
}

/// A page for the peer to read, and after it one for each of this side's queue pairs to read into.
pub struct Probe {
    buffer: RegisteredBuffer,
    pub(super) target: ProbeTarget,
}

impl Probe {
    pub fn new(device: &Arc<Device>, pairs: usize, word: u32) -> Result<Self> {
        let mut buffer = RegisteredBuffer::new(
            device,
            (1 + pairs) * BYTES,
            IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ,
        )?;
        buffer.write(0, &page_of(word));
        let remote = buffer.remote();
        Ok(Self { buffer, target: ProbeTarget { remote, word } })
    }

    /// Reads the peer's page through every pair. Nothing else may be in flight. `pause` returns
    /// whether to go on waiting.
    pub fn read(
        &self,
        ProbeTarget { remote, word }: ProbeTarget,
        pairs: &[&QueuePair],
        completions: &CompletionQueue,
        mut pause: impl FnMut() -> bool,
    ) -> Result<()> {
        let operation = Opcode::Read { address: remote.address, key: remote.key };
        for (pair, page) in pairs.iter().zip(1..) {
            let local = self.buffer.sge(page * BYTES..(page + 1) * BYTES);
            pair.post(0, &[WorkRequest { operation, local }])?;
        }
        for _ in pairs {
            completions.outcome(&next_completion(completions, &mut pause)?)?;
        }
        let mut pages = Vec::new();
        self.buffer.append_to(&mut pages, BYTES..(1 + pairs.len()) * BYTES);
        if pages != page_of(word).repeat(pairs.len()) {
            bail!(Device, "a test read brought the wrong bytes");
        }
        Ok(())
    }
}

fn page_of(word: u32) -> Vec<u8> {
    word.to_le_bytes().repeat(BYTES / size_of_val(&word))
}

fn next_completion(completions: &CompletionQueue, mut pause: impl FnMut() -> bool) -> Result<ibv_wc> {
    loop {
        if let [completion] = completions.poll(&mut [ibv_wc::default()])? {
            return Ok(*completion);
        }
        if !pause() {
            bail!(Deadline, "a test read got no answer in time");
        }
    }
}
