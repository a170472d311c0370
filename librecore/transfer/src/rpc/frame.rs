//! Private buffers for frames, and the pool that recycles them.

use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard};

use recore_common::{Result, error, require};

/// The longest frame. The shortest has one byte.
pub const MAX_FRAME_BYTES: usize = 1 << 20;

pub fn is_frame_len(len: usize) -> bool {
    (1..=MAX_FRAME_BYTES).contains(&len)
}

const ALIGNMENT: usize = 64;
const POOL_BYTES: usize = 16 << 20;
const POOL_BUFFERS: usize = 128;

/// The last to come back is last.
static POOL: Mutex<Pool> = Mutex::new(Pool { buffers: Vec::new(), bytes: 0 });

struct Pool {
    buffers: Vec<PooledBuffer>,
    bytes: usize,
}

#[derive(Default)]
struct PooledBuffer {
    bytes: Vec<u8>,
    /// If it has one, every byte is zero or was written by that channel.
    owner: Option<u64>,
}

/// Bytes that no peer can change, at a multiple of 64. Dropping it recycles them.
pub struct Frame {
    buffer: PooledBuffer,
    start: usize,
    len: usize,
}

impl Frame {
    /// It may hold an earlier frame's bytes, so fill all of it.
    pub fn new(len: usize) -> Result<Self> {
        require!(len <= MAX_FRAME_BYTES, "a frame has at most {MAX_FRAME_BYTES} bytes; got {len}");
        Self::take(len, None)
    }

    /// Holds only zeros, and what the same owner wrote before.
    pub(super) fn for_owner(len: usize, owner: u64) -> Result<Self> {
        Self::take(len, Some(owner))
    }

    pub(super) fn copy_of(bytes: &[u8]) -> Result<Self> {
        let mut frame = Self::new(bytes.len())?;
        frame.copy_from_slice(bytes);
        Ok(frame)
    }

    fn take(len: usize, owner: Option<u64>) -> Result<Self> {
        let size = size_for(len);
        let mut buffer = pool().and_then(|mut pool| pool.take(size, owner)).unwrap_or_default();
        if buffer.bytes.is_empty() || buffer.owner != owner {
            buffer.bytes.clear();
            let refused = |_| error!(OutOfMemory, "no memory for a frame of {len} bytes");
            buffer.bytes.try_reserve_exact(size).map_err(refused)?;
            buffer.bytes.resize(size, 0);
            buffer.owner = owner;
        }
        Ok(Self { start: buffer.bytes.as_ptr().addr().wrapping_neg() % ALIGNMENT, buffer, len })
    }
}

/// Four sizes to each doubling, so a large buffer is at most a quarter more than its frame.
fn size_for(len: usize) -> usize {
    len.max(1).next_multiple_of((len.next_power_of_two() / 8).max(256)) + ALIGNMENT
}

/// Never waits, since a forked child may find it locked for good.
fn pool() -> Option<MutexGuard<'static, Pool>> {
    (0..100).find_map(|_| POOL.try_lock().inspect_err(|_| std::hint::spin_loop()).ok())
}

impl Pool {
    /// Buffers with owners and those without stay apart, so that steady traffic clears none.
    fn take(&mut self, size: usize, owner: Option<u64>) -> Option<PooledBuffer> {
        let fits = |it: &PooledBuffer| it.bytes.len() == size && it.owner.is_some() == owner.is_some();
        let own = self.buffers.iter().rposition(|it| fits(it) && it.owner == owner);
        own.or_else(|| self.buffers.iter().rposition(fits)).map(|at| self.remove(at))
    }

    /// Returns the oldest, if they no longer fit, to be freed outside the lock.
    fn put(&mut self, buffer: PooledBuffer) -> Vec<PooledBuffer> {
        self.bytes += buffer.bytes.len();
        self.buffers.push(buffer);
        let mut surplus = Vec::new();
        while self.bytes > POOL_BYTES || self.buffers.len() > POOL_BUFFERS {
            surplus.push(self.remove(0));
        }
        surplus
    }

    fn remove(&mut self, at: usize) -> PooledBuffer {
        self.bytes -= self.buffers[at].bytes.len();
        self.buffers.remove(at)
    }
}

impl Drop for Frame {
    fn drop(&mut self) {
        let _surplus = pool().map(|mut pool| pool.put(std::mem::take(&mut self.buffer)));
    }
}

impl Deref for Frame {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.buffer.bytes[self.start..][..self.len]
    }
}

impl DerefMut for Frame {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.buffer.bytes[self.start..][..self.len]
    }
}

#[test]
fn a_buffer_is_little_larger_than_its_frame() {
    assert!(
        (0..=MAX_FRAME_BYTES).all(|len| (len + ALIGNMENT..=len + len / 4 + 320).contains(&size_for(len)))
    );
}

#[test]
fn the_pool_keeps_the_latest_and_stays_within_its_bounds() {
    let mut pool = Pool { buffers: Vec::new(), bytes: 0 };
    for size in [1, MAX_FRAME_BYTES] {
        (0..200).for_each(|mark| _ = pool.put(PooledBuffer { bytes: vec![mark; size], owner: None }));
        assert!(pool.bytes <= POOL_BYTES && pool.buffers.len() <= POOL_BUFFERS);
        assert_eq!(pool.take(size, None).unwrap().bytes[0], 199);
    }
}
