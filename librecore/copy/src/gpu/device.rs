//! The process's GPUs: opening one by name, and telling its memory from the host's.

use std::ffi::CStr;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};

use recore_common::{Error, Result, bail, error, require};
use rustix::io::{FdFlags, fcntl_setfd};

use super::driver::{Allocation, Driver};
use super::pinned::{PinnedBuffer, PinnedPool};
use super::vendor::{Kernel, MemoryKind, Program, Vendor};
use super::{cuda, hip};
use crate::copier::Stream;
use crate::request::AddressRange;

/// One GPU. Once opened, it lasts as long as the process.
#[derive(derive_more::Display)]
#[display("{vendor}:{ordinal}")]
pub struct Device {
    pub(super) vendor: &'static str,
    pub(super) ordinal: usize,
    pub(super) driver: Driver,
    pool: PinnedPool,
    /// The programs that are loaded, each with its module.
    modules: Mutex<Vec<(&'static Program, usize)>>,
    /// For copies that start after their caller has returned, when its stream may be gone.
    pub(super) own_stream: Stream,
}

/// A vendor's library, and the GPUs that have been opened through it.
struct VendorState {
    name: &'static str,
    load: fn() -> Result<Box<dyn Vendor>>,
    vendor: OnceLock<Result<Box<dyn Vendor>>>,
    /// The process that loaded it.
    process: AtomicU32,
    devices: Mutex<Vec<&'static Device>>,
}

/// What the names of GPUs begin with.
pub const VENDORS: [&str; 2] = ["cuda", "hip"];

static LIBRARIES: [VendorState; 2] =
    [VendorState::new(VENDORS[0], cuda::load), VendorState::new(VENDORS[1], hip::load)];

impl VendorState {
    const fn new(name: &'static str, load: fn() -> Result<Box<dyn Vendor>>) -> Self {
        let devices = Mutex::new(Vec::new());
        Self { name, load, vendor: OnceLock::new(), process: AtomicU32::new(0), devices }
    }

    fn vendor(&self) -> Result<&dyn Vendor> {
        let process = std::process::id();
        let loader = self.process.compare_exchange(0, process, Relaxed, Relaxed).err().unwrap_or(process);
        // No driver works in a child, which may also find the locks here held.
        if loader != process && !matches!(self.vendor.get(), Some(Err(_))) {
            bail!(
                Forked,
                "a GPU was opened before a fork, and works only in the parent; spawn the child instead"
            );
        }
        self.vendor.get_or_init(self.load).as_deref().map_err(Error::clone)
    }

    fn open(&'static self, ordinal: Option<usize>) -> Result<&'static Device> {
        let (name, vendor) = (self.name, self.vendor()?);
        let ordinal = ordinal.map_or_else(|| vendor.current(), Ok)?;
        let mut devices = self.devices.lock().unwrap();
        if let Some(device) = devices.iter().find(|device| device.ordinal == ordinal) {
            return Ok(device);
        }
        let count = vendor.count()?;
        if ordinal >= count {
            bail!(Unavailable, "there is no {name}:{ordinal}: the number of GPUs is {count}");
        }
        let driver = Driver::open(vendor, ordinal)?;
        let (own_stream, pool, modules) = (driver.new_stream()?, PinnedPool::default(), Mutex::default());
        let device = Box::leak(Box::new(Device { vendor: name, ordinal, driver, pool, modules, own_stream }));
        devices.push(device);
        Ok(device)
    }
}

impl Device {
    /// Opens "cuda:N" or "hip:N". Without a number, it is the calling thread's current GPU.
    pub fn open(name: &str) -> Result<&'static Self> {
        let invalid =
            || error!(InvalidArgument, "device must be \"cpu\", \"cuda:N\" or \"hip:N\"; got {name:?}");
        let (vendor, ordinal) = match name.split_once(':') {
            Some((vendor, ordinal)) => (vendor, Some(ordinal.parse().map_err(|_| invalid())?)),
            None => (name, None),
        };
        LIBRARIES.iter().find(|library| library.name == vendor).ok_or_else(invalid)?.open(ordinal)
    }

    /// How many GPUs one of the `VENDORS` has here.
    pub fn count(vendor: &str) -> Result<usize> {
        LIBRARIES.iter().find(|library| library.name == vendor).map_or(Ok(0), |it| it.vendor()?.count())
    }

    /// New memory on the GPU, whose contents are arbitrary.
    pub fn allocate(&self, bytes: usize) -> Result<Allocation> {
        Allocation::new(self.driver, bytes)
    }

    pub fn driver(&self) -> Driver {
        self.driver
    }

    /// A buffer of at least that size, for work on that stream.
    pub fn pinned_buffer(&'static self, bytes: usize, stream: Stream) -> Result<PinnedBuffer> {
        self.pool.lease(self.driver, bytes, stream)
    }

    /// The first call for a program loads it, which may wait for the whole device.
    pub fn kernel(&self, program: &'static Program, name: &CStr) -> Result<Kernel> {
        let mut modules = self.modules.lock().unwrap();
        let module = match modules.iter().find(|(loaded, _)| std::ptr::eq(*loaded, program)) {
            Some(&(_, module)) => module,
            None => self.driver.load(program).inspect(|&module| modules.push((program, module)))?,
        };
        self.driver.find_kernel(module, name)
    }

    /// Without it, copies are only slower. On an AMD GPU it would cost every process a compilation.
    pub(super) fn copy_kernel(&self) -> Option<Kernel> {
        static PROGRAM: Program =
            Program { source: include_str!("kernels.cu"), ptx: include_str!("kernels.ptx") };
        (self.vendor == "cuda").then(|| self.kernel(&PROGRAM, c"copy_blocks").ok()).flatten()
    }

    /// A graph would replay the copies without the host's part of the work.
    pub(super) fn check_stream(&self, stream: Stream) -> Result<()> {
        require!(
            !self.driver.is_capturing(stream)?,
            "the stream is being captured into a graph, which cannot hold recore's work on the host"
        );
        Ok(())
    }

    /// Says what memory a range is, which must not be empty. Its first and last bytes must be of one kind.
    pub fn locate(&self, what: impl Display, range: AddressRange) -> Result<MemoryKind> {
        let last = range.address.saturating_add(range.bytes - 1);
        match self.driver.locate(range.address)? {
            MemoryKind::Device { ordinal, allocation, is_local } => {
                // Memory that was mapped in parts may count as several allocations.
                require!(
                    allocation.contains(&last)
                        || matches!(self.driver.locate(last)?, MemoryKind::Device { .. }),
                    "{what} runs past the end of its allocation on the GPU"
                );
                Ok(MemoryKind::Device { ordinal, allocation, is_local: is_local && ordinal == self.ordinal })
            }
            MemoryKind::Pinned(pinned) if pinned.contains(&last) => Ok(MemoryKind::Pinned(pinned)),
            _ => {
                require!(
                    host_can_read(range.address) && host_can_read(last),
                    "{what} is neither host memory nor that of a {} device",
                    self.vendor
                );
                Ok(MemoryKind::Pageable)
            }
        }
    }

    /// Exports a range of its memory for a network adapter. Also gives the offset of `address` in the file.
    /// `None` if the GPU or its driver has no dma-buf.
    pub fn export_dmabuf(&self, address: usize, bytes: usize) -> Result<Option<(OwnedFd, u64)>> {
        require!(bytes > 0, "an empty range of a GPU's memory cannot be exported");
        let memory = self.locate("the range", AddressRange { address, bytes })?;
        require!(
            matches!(memory, MemoryKind::Device { ordinal, .. } if ordinal == self.ordinal),
            "the range is not in the memory of {self}"
        );
        let exported = self.driver.export_dmabuf(address..address + bytes)?;
        Ok(exported.inspect(|(file, _)| _ = fcntl_setfd(file, FdFlags::CLOEXEC)))
    }
}

/// Asks the kernel, which reports a bad address where a load would crash.
#[allow(unsafe_code)]
fn host_can_read(address: usize) -> bool {
    let (word, requeue) = (address & !3, libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG);
    // SAFETY: this requeue of no waiters only reads the word.
    let result = unsafe { libc::syscall(libc::SYS_futex, word, requeue, 0, 0usize, word, 0) };
    result >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT)
}
