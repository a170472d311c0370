//! Registered memory, and the count of what is using it.
#![allow(unsafe_code)]

use std::any::Any;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{Ordering::SeqCst, fence};
use std::sync::{Arc, Condvar, Mutex};

use recore_common::{Result, bail, error};

use super::descriptor::{Access, Descriptor, Direction, Extent, fits};
use super::mapping::Mapping;
use crate::net::unguessable;

pub(super) enum Backing {
    /// The caller's.
    Host,
    Shared(Mapping),
    /// The caller's, on a GPU: any dma-buf, and the region's offset in it.
    Device(Option<(OwnedFd, u64)>),
}

/// Memory that transfers may use. No reference to its bytes is ever made, since peers change them.
pub struct Region {
    descriptor: Descriptor,
    address: usize,
    memory: Backing,
    state: Mutex<State>,
    idle: Condvar,
}

#[derive(Default)]
struct State {
    guards: usize,
    is_closed: bool,
    /// What a peer on this host maps.
    file: Option<Arc<OwnedFd>>,
    was_shared: bool,
    /// Adapters' registrations, by their keys.
    attached: Vec<(usize, Arc<dyn Any + Send + Sync>)>,
}

impl Region {
    pub(super) fn new(
        address: usize,
        len: usize,
        access: Access,
        memory: Backing,
        file: Option<OwnedFd>,
    ) -> Self {
        let descriptor = Descriptor { id: unguessable(), len: len as u64, access };
        let state = Mutex::new(State { file: file.map(Arc::new), ..State::default() });
        Self { descriptor, address, memory, state, idle: Condvar::new() }
    }

    /// What a peer needs in order to use it.
    pub fn descriptor(&self) -> Descriptor {
        self.descriptor
    }

    /// Of its first byte.
    pub fn address(&self) -> usize {
        self.address
    }

    /// For device memory: its dma-buf, and its offset in that.
    pub fn dmabuf(&self) -> Option<(BorrowedFd<'_>, u64)> {
        if let Backing::Device(Some((file, offset))) = &self.memory {
            Some((file.as_fd(), *offset))
        } else {
            None
        }
    }

    pub(crate) fn is_on_device(&self) -> bool {
        matches!(self.memory, Backing::Device(_))
    }

    pub(crate) fn check_on_host(&self) -> Result<()> {
        let cause = "a region of device memory can be used only over RDMA";
        if self.is_on_device() { Err(error!(Unavailable, "{cause}")) } else { Ok(()) }
    }

    pub(crate) fn share_file(&self) -> Option<Arc<OwnedFd>> {
        let mut state = self.state.lock().unwrap();
        state.was_shared = state.file.is_some();
        state.file.clone()
    }

    /// Keeps the memory valid until the result is dropped.
    pub(crate) fn acquire(self: &Arc<Self>) -> Result<RegionGuard> {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            bail!(Closed, "the region is closed");
        }
        state.guards += 1;
        Ok(RegionGuard(self.clone()))
    }

    /// What was attached under `key`, or else is now. The region drops it on closing, after its last guard.
    /// So a copy must not outlive the caller's `RegionGuard`.
    pub(crate) fn attached<T: Any + Send + Sync>(
        self: &Arc<Self>,
        key: usize,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let _open = self.acquire()?;
        let attached = &mut self.state.lock().unwrap().attached;
        let found = attached.iter().filter(|it| it.0 == key).find_map(|it| it.1.clone().downcast().ok());
        found.map_or_else(|| make().map(Arc::new).inspect(|made| attached.push((key, made.clone()))), Ok)
    }

    /// Waits for the guards, and calls `revoke` before the adapters' registrations are dropped.
    /// Returns the mapping, if peers may still have it mapped too.
    pub(super) fn retire(&self, revoke: impl FnOnce()) -> Option<&Mapping> {
        let mut state = self.state.lock().unwrap();
        state.is_closed = true;
        let mut state = self.idle.wait_while(state, |state| state.guards > 0).unwrap();
        let State { was_shared, attached, .. } =
            std::mem::replace(&mut *state, State { is_closed: true, ..State::default() });
        drop(state);
        revoke();
        drop(attached);
        let Backing::Shared(mapping) = &self.memory else { return None };
        was_shared.then_some(mapping).inspect(|mapping| mapping.mark_closed())
    }
}

/// While one exists, its region's memory is valid.
#[derive(derive_more::Deref)]
pub struct RegionGuard(Arc<Region>);

impl RegionGuard {
    /// The start of a range of host memory, which must lie in the region.
    pub(crate) fn host_pointer(&self, offset: u64, len: u64) -> *mut u8 {
        assert!(fits((offset, len), self.descriptor.len) && !self.is_on_device());
        (self.address + offset as usize) as *mut u8
    }

    /// Makes a transfer with a peer's region that is mapped here.
    pub(crate) fn copy_mapped(
        &self,
        direction: Direction,
        remote: &Mapping,
        extents: &[Extent],
    ) -> Result<()> {
        remote.check_open()?;
        for extent in extents {
            let local = self.host_pointer(extent.local, extent.len);
            let remote = remote.pointer(extent.remote, extent.len, direction == Direction::Write);
            let (from, to) = if direction == Direction::Read { (remote, local) } else { (local, remote) };
            // SAFETY: both ranges are checked and mapped. Bytes that a peer changes are only copied.
            unsafe { std::ptr::copy(from, to, extent.len as usize) };
        }
        fence(SeqCst);
        remote.check_open()
    }
}

impl Clone for RegionGuard {
    fn clone(&self) -> Self {
        self.state.lock().unwrap().guards += 1;
        Self(self.0.clone())
    }
}

impl Drop for RegionGuard {
    fn drop(&mut self) {
        let mut state = self.state.lock().unwrap();
        state.guards -= 1;
        if state.guards == 0 && state.is_closed {
            self.idle.notify_all();
        }
    }
}
