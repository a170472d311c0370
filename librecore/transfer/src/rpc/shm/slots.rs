//! The memory that a channel's two sides share: a page of counters, and then each direction's slots.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use recore_common::{Result, error};
use rustix::mm::{Advice, madvise};

use crate::memory::{Access, Mapping};
use crate::rpc::frame::MAX_FRAME_BYTES;
use crate::rpc::io::WINDOW;

/// One more than the window, for the frame that the receiver still holds.
pub const SLOTS: usize = WINDOW + 1;
/// Divides 2³², so the counters may wrap.
pub const ENTRIES: usize = SLOTS.next_power_of_two();

const COUNTER_BYTES: usize = 4096;
const LEN: usize = COUNTER_BYTES + 2 * SLOTS * MAX_FRAME_BYTES;
const _: () = assert!(2 * size_of::<Counters>() <= COUNTER_BYTES);

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub struct CachePadded<T>(pub T);

#[repr(C)]
pub struct Sent {
    pub count: AtomicU32,
    /// Frame n's is at n modulo `ENTRIES`: its length times 256, plus its slot.
    pub entries: [AtomicU32; ENTRIES],
}

/// One direction's counters.
#[repr(C)]
pub struct Counters {
    pub sent: CachePadded<Sent>,
    /// How many frames the receiver has finished with.
    pub released: CachePadded<AtomicU32>,
    pub receiver_sleeps: CachePadded<AtomicU32>,
    pub sender_sleeps: CachePadded<AtomicU32>,
}

pub struct Slots {
    mapping: Arc<Mapping>,
    /// The direction that this side sends in: 0 for the client.
    side: usize,
}

impl Slots {
    /// The listener's, and the sealed file for its client.
    pub fn create() -> Result<(Self, OwnedFd)> {
        let (mapping, file) = Mapping::new(LEN, Access::Write)?;
        let file = file.ok_or_else(|| error!(Unavailable, "the kernel cannot seal shared memory"))?;
        Ok((Self { mapping: mapping.into(), side: 1 }, file))
    }

    /// The client's, unless the file could crash it.
    pub fn open(file: &OwnedFd) -> Option<Self> {
        Mapping::of_peer(file, LEN as u64, Access::Write)
            .map(|mapping| Self { mapping: mapping.into(), side: 0 })
    }

    pub fn share_outgoing(&self) -> Outgoing {
        Outgoing(Self { mapping: self.mapping.clone(), side: self.side })
    }

    pub fn outgoing(&self) -> &Counters {
        &self.counters()[self.side]
    }

    pub fn incoming(&self) -> &Counters {
        &self.counters()[1 - self.side]
    }

    fn counters(&self) -> &[Counters; 2] {
        // SAFETY: the mapping starts on a page, holds both, and lasts as long as `self`. They are atomics.
        unsafe { &*(self.mapping.address() as *const [Counters; 2]) }
    }

    pub fn outgoing_frame(&mut self, slot: usize, len: usize) -> &mut [u8] {
        // SAFETY: the range is mapped, and the borrow makes this the only reference to it here. A peer that
        // breaks the protocol could change the bytes under it, which Rust does not allow for. Only a process
        // of the same user can, and a server copies each frame out before it parses it.
        unsafe { slice::from_raw_parts_mut(self.start(self.side, slot, len), len) }
    }

    pub fn incoming_frame(&self, slot: usize, len: usize) -> &[u8] {
        // SAFETY: the range is mapped, and this side never writes to it. As for the peer, see above.
        unsafe { slice::from_raw_parts(self.start(1 - self.side, slot, len), len) }
    }

    fn start(&self, side: usize, slot: usize, len: usize) -> *mut u8 {
        assert!(slot < SLOTS && len <= MAX_FRAME_BYTES);
        (self.mapping.address() + COUNTER_BYTES + (side * SLOTS + slot) * MAX_FRAME_BYTES) as *mut u8
    }
}

/// The slots that this side sends in, for another thread. It gives no reference to their bytes.
pub struct Outgoing(Slots);

impl Outgoing {
    /// Whether the receiver has finished with that frame, which must be one of the last 2³¹.
    pub fn is_released(&self, frame: u32) -> bool {
        self.0.outgoing().released.0.load(SeqCst).wrapping_sub(frame) as i32 > 0
    }

    /// Frees the whole pages of a slot from byte `from` on, in both processes. No frame may be using them.
    pub fn discard(&self, slot: usize, from: usize) {
        let (start, page) = (self.0.start(self.0.side, slot, from).addr(), rustix::param::page_size());
        let (first, end) = ((start + from).next_multiple_of(page), (start + MAX_FRAME_BYTES) / page * page);
        // SAFETY: the pages lie within the slot, and stay mapped. A frame is in them only if the peer
        // released it before it was sent, which is no worse than the peer's writing zeros there.
        _ = unsafe { madvise(first as *mut _, end - first, Advice::LinuxRemove) };
    }
}
