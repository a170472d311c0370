//! Memory that an adapter may touch.
//!
//! The adapter checks every request against a registration, so registering is the unsafe step, and posting
//! a request is not.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use memmap2::{Advice, MmapMut, MmapRaw};
use recore_common::{Result, error};
use serde::{Deserialize, Serialize};

use super::Device;
use super::abi::*;
use super::library::Owned;
use crate::memory::{Access, Descriptor, Region};

#[derive(Clone, Copy)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
}

/// A region, as its owner's adapter knows it.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct RemoteRegion {
    pub address: u64,
    pub key: u32,
}

/// What requests call the region's first byte. Adapters soon reuse a key, and programs an address, so a
/// request for a closed region could otherwise reach a later one. The offset in a huge page stays.
pub fn iova(region: &Region) -> u64 {
    const HUGE_PAGE: u64 = 2 << 20;
    region.descriptor().id as u64 % (1 << 46) / HUGE_PAGE * HUGE_PAGE + region.address() as u64 % HUGE_PAGE
}

/// Once this is dropped, the adapter refuses its keys.
pub struct Registration {
    keys: Keys,
    // Dropped in this order.
    _region: Owned<ibv_mr>,
    _device: Arc<Device>,
}

impl Registration {
    /// Registers the region, with its rights, unless this device has done so. The keys last until it closes.
    pub fn keys_of(region: &Arc<Region>, device: &Arc<Device>) -> Result<Keys> {
        let (address, Descriptor { len, access, .. }) = (region.address() as u64, region.descriptor());
        let access = IBV_ACCESS_LOCAL_WRITE
            | match access {
                Access::Local => 0,
                Access::Read => IBV_ACCESS_REMOTE_READ,
                Access::Write => IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            };
        // SAFETY: an open region may be read and written, and it drops what is attached when it closes.
        let register = || unsafe {
            match region.dmabuf() {
                Some(buffer) => Self::dma_buf(device, buffer, iova(region), len as usize, access),
                None => Self::host(device, address, iova(region), len as usize, access),
            }
        };
        // A registration keeps its device alive, so no other device can come to have this address.
        Ok(region.attached(Arc::as_ptr(device) as usize, register)?.keys)
    }

    /// Requests name the byte at `address` as `iova`. The two must agree within a page.
    ///
    /// # Safety
    /// While the registration lasts, the memory must bear being read, and written if `access` allows it.
    unsafe fn host(device: &Arc<Device>, address: u64, iova: u64, len: usize, access: c_int) -> Result<Self> {
        let library = device.library;
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        let region = unsafe {
            Owned::new(
                (library.ibv_reg_mr_iova)(device.domain.get(), address as _, len, iova, access),
                library.ibv_dereg_mr,
            )
        };
        Self::new(device, region, &format!("register {len} bytes"))
    }

    /// Requests name the byte at `offset` in the buffer as `address`. The two must agree within a page.
    ///
    /// # Safety
    /// As for [`Self::host`].
    pub(super) unsafe fn dma_buf(
        device: &Arc<Device>,
        (buffer, offset): (BorrowedFd<'_>, u64),
        address: u64,
        len: usize,
        access: c_int,
    ) -> Result<Self> {
        let register = device.library.ibv_reg_dmabuf_mr.ok_or_else(|| {
            error!(Unavailable, "this libibverbs cannot register a dma-buf; install rdma-core 34 or later")
        })?;
        // SAFETY: the domain and the file are alive, and the caller vouches for the memory.
        let region = unsafe {
            let region = register(device.domain.get(), offset, len, address, buffer.as_raw_fd(), access);
            Owned::new(region, device.library.ibv_dereg_mr)
        };
        match region.as_ref().err().and_then(io::Error::raw_os_error) {
            Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT) => Err(error!(
                Unavailable,
                "RDMA device {} cannot reach a dma-buf; copy through host memory", device.name
            )),
            _ => Self::new(device, region, &format!("register a dma-buf of {len} bytes")),
        }
    }

    fn new(device: &Arc<Device>, region: io::Result<Owned<ibv_mr>>, action: &str) -> Result<Self> {
        let region = region.map_err(device.failed_to(action))?;
        // SAFETY: the region is alive, and its keys do not change.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.get() };
        Ok(Self { keys: Keys { local: lkey, remote: rkey }, _region: region, _device: device.clone() })
    }
}

/// Registered memory of our own. It is only copied to and from, since the adapter writes to it at any time.
pub struct RegisteredBuffer {
    // Dropped in this order.
    registration: Registration,
    /// Whole pages, so that none of the heap is pinned. A forked child neither uses nor drops them.
    pages: MmapRaw,
}

impl RegisteredBuffer {
    pub fn new(device: &Arc<Device>, len: usize, access: c_int) -> Result<Self> {
        let pages = MmapMut::map_anon(len);
        let pages = MmapRaw::from(
            pages.map_err(|cause| error!(OutOfMemory, "no memory for an RDMA buffer: {cause}"))?,
        );
        // Before Linux 5.12, a write after a fork would move a page away from the adapter.
        let advised = pages.advise(Advice::DontFork);
        advised.map_err(|cause| error!(OutOfMemory, "cannot keep an RDMA buffer from forks: {cause}"))?;
        let address = pages.as_mut_ptr() as u64;
        // SAFETY: the pages outlive the registration, and nothing refers to them.
        let registration = unsafe { Registration::host(device, address, address, len, access) }?;
        Ok(Self { registration, pages })
    }

    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion { address: self.pages.as_mut_ptr() as u64, key: self.registration.keys.remote }
    }

    /// Names the range to the adapter.
    pub fn sge(&self, range: Range<usize>) -> ibv_sge {
        ibv_sge {
            addr: self.start_of(&range) as u64,
            length: range.len() as u32,
            lkey: self.registration.keys.local,
        }
    }

    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        // SAFETY: the range is inside the pages, which `bytes` cannot refer to.
        unsafe {
            self.start_of(&(offset..offset + bytes.len()))
                .copy_from_nonoverlapping(bytes.as_ptr(), bytes.len())
        }
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>, range: Range<usize>) {
        bytes.reserve(range.len());
        // SAFETY: the range is inside the pages, and the copy fills the capacity that was just reserved.
        unsafe {
            self.start_of(&range).copy_to_nonoverlapping(bytes.as_mut_ptr().add(bytes.len()), range.len());
            bytes.set_len(bytes.len() + range.len());
        }
    }

    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.pages.len());
        self.pages.as_mut_ptr().wrapping_add(range.start)
    }
}
