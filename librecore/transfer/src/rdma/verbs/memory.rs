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
use recore_common::{Error, Result, bail, error, random};
use serde::{Deserialize, Serialize};

use super::Device;
use super::abi::*;
use super::library::Owned;
use crate::memory::{Access, Descriptor, Region};

#[derive(Clone, Copy)]
pub struct Keys {
    pub local: u32,
    pub remote: u32,
    /// Whether the adapter may store what it reads in the region.
    pub is_writable: bool,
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
    alias(region.address() as u64, region.descriptor().id as u64)
}

fn alias(address: u64, random: u64) -> u64 {
    const HUGE_PAGE: u64 = 2 << 20;
    random % (1 << 46) / HUGE_PAGE * HUGE_PAGE + address % HUGE_PAGE
}

/// For a region that the kernel will not pin for writing.
pub fn unwritable() -> Error {
    error!(
        Unavailable,
        "RDMA cannot write to the region, as is so for a mapping of a file on a disk; let it only be read, \
         or use memory that maps no such file"
    )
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
        // A registration keeps its device alive, so no other device can come to have this address.
        Ok(region.attached(Arc::as_ptr(device) as usize, || Self::of(region, device))?.keys)
    }

    /// The result must be attached to the region.
    fn of(region: &Region, device: &Arc<Device>) -> Result<Self> {
        let Descriptor { len, access: rights, .. } = region.descriptor();
        let (address, iova, len) = (region.address() as u64, iova(region), len as usize);
        let access = IBV_ACCESS_LOCAL_WRITE
            | match rights {
                Access::Local => 0,
                Access::Read => IBV_ACCESS_REMOTE_READ,
                Access::Write => IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
            };
        // SAFETY: an open region may be read and written, and it drops what is attached when it closes.
        let by_address = |access| unsafe { Self::by_address(device, address, iova, len, access) };
        // SAFETY: likewise.
        let by_file =
            region.dmabuf().and_then(|buffer| unsafe { Self::dma_buf(device, buffer, iova, len, access) });
        let is_fault = |cause: &io::Error| cause.raw_os_error() == Some(libc::EFAULT);
        let registered = match by_file.unwrap_or_else(|| by_address(access)) {
            Err(cause) if is_fault(&cause) && region.is_on_device() => bail!(
                Unavailable,
                "RDMA device {} cannot reach the GPU's memory; use drivers that have dma-buf, load \
                 nvidia-peermem, or copy through host memory",
                device.name
            ),
            Err(cause) if is_fault(&cause) && rights == Access::Write => return Err(unwritable()),
            Err(cause) if is_fault(&cause) => by_address(access & !IBV_ACCESS_LOCAL_WRITE),
            registered => registered,
        };
        registered.map_err(device.failed_to(&format!("register {len} bytes")))
    }

    /// Requests name the byte at `address` as `iova`. The two must agree within a page. The memory may be a GPU's,
    /// if the kernel has a peer memory module for it.
    ///
    /// # Safety
    /// While the registration lasts, the memory must bear being read, and written if `access` allows it.
    unsafe fn by_address(
        device: &Arc<Device>,
        address: u64,
        iova: u64,
        len: usize,
        access: c_int,
    ) -> io::Result<Self> {
        // SAFETY: the domain is alive, and the caller vouches for the memory.
        unsafe {
            Self::new(
                device,
                (device.library.ibv_reg_mr_iova)(device.domain.get(), address as _, len, iova, access),
                access,
            )
        }
    }

    /// Requests name the byte at `offset` in the buffer as `iova`. `None` if the library or the adapter has no dma-buf.
    ///
    /// # Safety
    /// As for [`Self::by_address`].
    pub(super) unsafe fn dma_buf(
        device: &Arc<Device>,
        (buffer, offset): (BorrowedFd<'_>, u64),
        iova: u64,
        len: usize,
        access: c_int,
    ) -> Option<io::Result<Self>> {
        let register = device.library.ibv_reg_dmabuf_mr?;
        // SAFETY: the domain and the file are alive, and the caller vouches for the memory.
        let registered = unsafe {
            Self::new(
                device,
                register(device.domain.get(), offset, len, iova, buffer.as_raw_fd(), access),
                access,
            )
        };
        let code = registered.as_ref().err().and_then(io::Error::raw_os_error);
        (!matches!(code, Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT))).then_some(registered)
    }

    /// # Safety
    /// `region` must have just come from a call that registers memory.
    unsafe fn new(device: &Arc<Device>, region: *mut ibv_mr, access: c_int) -> io::Result<Self> {
        // SAFETY: as the caller promised.
        let region = unsafe { Owned::new(region, device.library.ibv_dereg_mr) }?;
        // SAFETY: the region is alive, and its keys do not change.
        let ibv_mr { lkey, rkey, .. } = unsafe { *region.get() };
        let keys = Keys { local: lkey, remote: rkey, is_writable: access & IBV_ACCESS_LOCAL_WRITE != 0 };
        Ok(Self { keys, _region: region, _device: device.clone() })
    }
}

/// Registered memory of our own. It is only copied to and from, since the adapter writes to it at any time.
pub struct RegisteredBuffer {
    // Dropped in this order.
    registration: Registration,
    /// Whole pages, so that none of the heap is pinned. A forked child neither uses nor drops them.
    pages: MmapRaw,
    /// An alias, as a region's is. So an adapter that cannot use those fails the handshake, and no later transfer.
    iova: u64,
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
        let iova = alias(address, random());
        // SAFETY: the pages outlive the registration, and nothing refers to them.
        let registration = unsafe { Registration::by_address(device, address, iova, len, access) };
        let registration = registration.map_err(device.failed_to(&format!("register {len} bytes")))?;
        Ok(Self { registration, pages, iova })
    }

    pub fn remote(&self) -> RemoteRegion {
        RemoteRegion { address: self.iova, key: self.registration.keys.remote }
    }

    /// Names the range to the adapter.
    pub fn sge(&self, range: Range<usize>) -> ibv_sge {
        ibv_sge {
            addr: self.iova + (self.start_of(&range).addr() - self.pages.as_ptr().addr()) as u64,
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
