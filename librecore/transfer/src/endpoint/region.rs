//! Registered memory, and the count of what is using it.
#![allow(unsafe_code)]

use std::any::Any;
use std::collections::HashMap;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, Weak};

use recore_common::{Error, Result, bail, error, require};

use super::descriptor::fits;
use super::mapping::Mapping;
use super::stream::Stream;
use super::{Access, Descriptor, random};

enum Memory {
    /// The caller's.
    Host,
    Shared(Mapping),
    /// The caller's, on a GPU: a dma-buf, and the region's offset in it.
    Device(OwnedFd, u64),
}

/// Memory that transfers may use. No reference to its bytes is ever made, since peers change them.
pub struct Region {
    descriptor: Descriptor,
    address: usize,
    memory: Memory,
    state: Mutex<State>,
    idle: Condvar,
}

#[derive(Default)]
struct State {
    uses: usize,
    is_closed: bool,
    /// What a peer on this host maps.
    file: Option<Arc<OwnedFd>>,
    was_shared: bool,
    /// Adapters' registrations, by their keys.
    attached: Vec<(usize, Arc<dyn Any + Send + Sync>)>,
}

impl Region {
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
        if let Memory::Device(file, offset) = &self.memory { Some((file.as_fd(), *offset)) } else { None }
    }

    pub(super) fn check_on_host(&self) -> Result<()> {
        let cause = "a region of device memory can be used only over RDMA";
        if self.dmabuf().is_some() { Err(error!(Unavailable, "{cause}")) } else { Ok(()) }
    }

    pub(super) fn share_file(&self) -> Option<Arc<OwnedFd>> {
        let mut state = self.state.lock().unwrap();
        state.was_shared = state.file.is_some();
        state.file.clone()
    }

    /// Keeps the memory valid until the result is dropped.
    pub fn start_use(self: &Arc<Self>) -> Result<Use> {
        let mut state = self.state.lock().unwrap();
        if state.is_closed {
            bail!(Closed, "the region is closed");
        }
        state.uses += 1;
        Ok(Use(self.clone()))
    }

    /// What was attached under `key`, or else is now. The region drops it on closing, after its last use.
    /// So a copy must not outlive the caller's `Use`.
    pub fn attached<T: Any + Send + Sync>(
        self: &Arc<Self>,
        key: usize,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let _open = self.start_use()?;
        let attached = &mut self.state.lock().unwrap().attached;
        let found = attached.iter().filter(|it| it.0 == key).find_map(|it| it.1.clone().downcast().ok());
        found.map_or_else(|| make().map(Arc::new).inspect(|made| attached.push((key, made.clone()))), Ok)
    }
}

/// While one exists, its region's memory is valid.
pub struct Use(Arc<Region>);

impl Use {
    /// The start of a range of host memory, which must lie in the region.
    pub(super) fn host_pointer(&self, offset: u64, len: u64) -> *mut u8 {
        assert!(fits((offset, len), self.descriptor.len) && self.dmabuf().is_none());
        (self.address + offset as usize) as *mut u8
    }
}

impl Deref for Use {
    type Target = Arc<Region>;

    fn deref(&self) -> &Arc<Region> {
        &self.0
    }
}

impl Clone for Use {
    fn clone(&self) -> Self {
        self.state.lock().unwrap().uses += 1;
        Self(self.0.clone())
    }
}

impl Drop for Use {
    fn drop(&mut self) {
        let mut state = self.state.lock().unwrap();
        state.uses -= 1;
        if state.uses == 0 && state.is_closed {
            self.idle.notify_all();
        }
    }
}

/// An endpoint's open regions, and the streams that must hear when one closes.
#[derive(Default)]
pub struct Regions {
    open: Mutex<HashMap<u128, Arc<Region>>>,
    streams: Mutex<Vec<Weak<Stream>>>,
}

impl Regions {
    /// Registers the caller's memory.
    ///
    /// # Safety
    /// It can be read and written, with no reference to it in use during a transfer, until the region closes.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Registered> {
        check_range(address, len).map(|()| self.add(address, len, access, Memory::Host, None))
    }

    /// Registers memory of a GPU, which the CPU never touches. Its dma-buf keeps it for the adapter.
    pub fn register_device(
        self: &Arc<Self>,
        device: &str,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<Registered> {
        check_range(address, len)?;
        let (file, offset) = crate::gpu::export_dmabuf(device, address, len)?;
        Ok(self.add(address, len, access, Memory::Device(file, offset), None))
    }

    /// Registers new zeros, which a peer on this host can map.
    pub fn allocate(self: &Arc<Self>, len: usize, access: Access) -> Result<Registered> {
        require!(len > 0, "a region must not be empty");
        let (mapping, file) = Mapping::new(len, access)?;
        Ok(self.add(mapping.address(), len, access, Memory::Shared(mapping), file))
    }

    fn add(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        access: Access,
        memory: Memory,
        file: Option<OwnedFd>,
    ) -> Registered {
        let descriptor = Descriptor { id: random(), len: len as u64, access };
        let state = Mutex::new(State { file: file.map(Arc::new), ..State::default() });
        let region = Arc::new(Region { descriptor, address, memory, state, idle: Condvar::new() });
        self.open.lock().unwrap().insert(descriptor.id, region.clone());
        Registered { region, regions: self.clone(), closing: Mutex::default() }
    }

    /// For a peer.
    pub(super) fn find(&self, id: u128) -> Result<Use> {
        let region = self.open.lock().unwrap().get(&id).cloned();
        region.and_then(|region| region.start_use().ok()).ok_or_else(gone)
    }

    pub(super) fn add_stream(&self, stream: &Arc<Stream>) {
        let mut streams = self.streams.lock().unwrap();
        streams.retain(|stream| stream.strong_count() > 0);
        streams.push(Arc::downgrade(stream));
    }
}

pub(super) fn gone() -> Error {
    error!(Denied, "the descriptor's region has been closed or freed, or is another endpoint's")
}

fn check_range(address: usize, len: usize) -> Result<()> {
    require!(len > 0, "a region must not be empty");
    require!(address != 0 && address.checked_add(len).is_some(), "no memory has {len} bytes at {address:#x}");
    Ok(())
}

/// The owner's hold on a region. Dropping it closes the region.
pub struct Registered {
    region: Arc<Region>,
    regions: Arc<Regions>,
    closing: Mutex<()>,
}

impl Registered {
    /// Refuses new transfers, and waits for or cuts off those in flight. Then none can reach the memory.
    pub fn close(&self) -> Result<()> {
        let _alone = self.closing.lock().unwrap();
        self.withdraw().map_or(Ok(()), Mapping::detach)
    }

    /// Gives the mapping, if peers may still have it mapped too.
    fn withdraw(&self) -> Option<&Mapping> {
        let Region { descriptor, memory, state, idle, .. } = &*self.region;
        self.regions.open.lock().unwrap().remove(&descriptor.id)?;
        let mut state = state.lock().unwrap();
        state.is_closed = true;
        let mut state = idle.wait_while(state, |state| state.uses > 0).unwrap();
        let State { was_shared, attached, .. } =
            std::mem::replace(&mut *state, State { is_closed: true, ..State::default() });
        drop(state);
        let streams: Vec<_> = self.regions.streams.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
        streams.iter().for_each(|stream| stream.revoke(descriptor.id));
        drop(attached);
        let Memory::Shared(mapping) = memory else { return None };
        was_shared.then_some(mapping).inspect(|mapping| mapping.mark_closed())
    }

    pub(super) fn is_of(&self, regions: &Arc<Regions>) -> bool {
        Arc::ptr_eq(&self.regions, regions)
    }
}

impl Deref for Registered {
    type Target = Arc<Region>;

    fn deref(&self) -> &Arc<Region> {
        &self.region
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        self.withdraw();
    }
}
