//! An endpoint's regions: registering them, finding them for peers, and closing them.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use recore_common::{Result, require};

use super::descriptor::{Access, region_closed};
use super::mapping::Mapping;
use super::region::{Backing, Region, RegionGuard};

/// A connection, which tells its peer when a region closes.
pub trait Revoke: Send + Sync {
    fn revoke(&self, region: u128);
}

/// An endpoint's open regions, and the connections that must hear when one closes.
#[derive(Default)]
pub struct RegionTable {
    open: Mutex<HashMap<u128, Arc<Region>>>,
    connections: Mutex<Vec<Weak<dyn Revoke>>>,
}

impl RegionTable {
    /// Registers the caller's memory.
    ///
    /// # Safety
    /// It can be read and written, with no reference to it in use during a transfer, until the region closes.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        access: Access,
    ) -> Result<OwnedRegion> {
        check_range(address, len)?;
        Ok(self.add(Region::new(address, len, access, Backing::Host, None)))
    }

    /// Registers memory of a GPU, which the CPU never touches. `export` gives its dma-buf, which
    /// keeps it for the adapter, and its offset in that, unless the driver has none.
    ///
    /// # Safety
    /// If `export` succeeds, the range is a GPU's, or else fit for [`Self::register`].
    pub unsafe fn register_device(
        self: &Arc<Self>,
        address: usize,
        len: usize,
        access: Access,
        export: impl FnOnce() -> Result<Option<(OwnedFd, u64)>>,
    ) -> Result<OwnedRegion> {
        check_range(address, len)?;
        Ok(self.add(Region::new(address, len, access, Backing::Device(export()?), None)))
    }

    /// Registers new zeros, which a peer on this host can map.
    pub fn allocate(self: &Arc<Self>, len: usize, access: Access) -> Result<OwnedRegion> {
        require!(len > 0, "a region must not be empty");
        let (mapping, file) = Mapping::new(len, access)?;
        Ok(self.add(Region::new(mapping.address(), len, access, Backing::Shared(mapping), file)))
    }

    fn add(self: &Arc<Self>, region: Region) -> OwnedRegion {
        let region = Arc::new(region);
        self.open.lock().unwrap().insert(region.descriptor().id, region.clone());
        OwnedRegion { region, regions: self.clone(), closing: Mutex::default() }
    }

    /// For a peer.
    pub(crate) fn find(&self, id: u128) -> Result<RegionGuard> {
        let region = self.open.lock().unwrap().get(&id).cloned();
        region.and_then(|region| region.acquire().ok()).ok_or_else(region_closed)
    }

    pub(crate) fn add_connection(&self, connection: Weak<dyn Revoke>) {
        let mut connections = self.connections.lock().unwrap();
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(connection);
    }
}

fn check_range(address: usize, len: usize) -> Result<()> {
    require!(len > 0, "a region must not be empty");
    require!(address != 0 && address.checked_add(len).is_some(), "no memory has {len} bytes at {address:#x}");
    Ok(())
}

/// A region, as the program that registered it holds it. Dropping it closes the region.
#[derive(derive_more::Deref)]
pub struct OwnedRegion {
    #[deref]
    region: Arc<Region>,
    regions: Arc<RegionTable>,
    closing: Mutex<()>,
}

impl OwnedRegion {
    /// Refuses new transfers, and waits for or cuts off those in flight. Then none can reach the memory.
    pub fn close(&self) -> Result<()> {
        let _lock = self.closing.lock().unwrap();
        self.unregister().map_or(Ok(()), Mapping::detach)
    }

    /// Gives the mapping, if peers may still have it mapped too.
    fn unregister(&self) -> Option<&Mapping> {
        let id = self.descriptor().id;
        self.regions.open.lock().unwrap().remove(&id)?;
        self.region.retire(|| {
            let open: Vec<_> =
                self.regions.connections.lock().unwrap().iter().filter_map(Weak::upgrade).collect();
            open.iter().for_each(|connection| connection.revoke(id));
        })
    }

    pub(crate) fn is_of(&self, regions: &Arc<RegionTable>) -> bool {
        Arc::ptr_eq(&self.regions, regions)
    }
}

impl Drop for OwnedRegion {
    fn drop(&mut self) {
        self.unregister();
    }
}
