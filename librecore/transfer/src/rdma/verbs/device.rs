//! Finding and opening adapters.

#![allow(unsafe_code)]

use std::io;
use std::path::Path;
use std::sync::Arc;

use recore_common::{Error, Result, error};
use rustix::process::{Resource, getrlimit};

use super::abi::*;
use super::library::{Library, Owned, check, text};

/// The kernel lists adapters here, and the folder exists once its RDMA core is loaded.
pub const SYSFS: &str = "/sys/class/infiniband";

/// An open adapter, with the protection domain of one endpoint: no other endpoint's peers can use its keys.
pub struct Device {
    pub(super) name: String,
    limits: ibv_device_attr,
    pub(super) library: &'static Library,
    pub(super) calls: ibv_context,
    // Dropped in this order.
    pub(super) domain: Owned<ibv_pd>,
    pub(super) context: Owned<ibv_context>,
}

impl Device {
    /// The adapter of that name, or else all that can be opened. Never none.
    pub fn open_all(wanted: Option<&str>) -> Result<Vec<Arc<Self>>> {
        let library = Library::get()?;
        let mut count = 0;
        // SAFETY: the argument is a place for the count.
        let list = unsafe { (library.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            return Err(no_list(&io::Error::last_os_error()));
        }
        let (mut names, mut opened) = (Vec::new(), Vec::new());
        for index in 0..count as usize {
            // SAFETY: the list has `count` devices, which last until it is freed.
            let (device, name) =
                unsafe { (*list.add(index), text((library.ibv_get_device_name)(*list.add(index)))) };
            if wanted.is_none_or(|wanted| wanted == name) {
                // SAFETY: likewise.
                opened.push(unsafe { Self::open(library, device, &name) }.map(Arc::new).map_err(|cause| {
                    error!(
                        Unavailable,
                        "cannot open RDMA device {name}: {cause}; check the access to /dev/infiniband"
                    )
                }));
            }
            names.push(name);
        }
        // SAFETY: open devices outlive their list.
        unsafe { (library.ibv_free_device_list)(list) };

        if opened.is_empty() {
            return Err(no_device(wanted, &names, Path::new(SYSFS)));
        }
        if opened.iter().any(Result::is_ok) {
            opened.retain(Result::is_ok);
        }
        opened.into_iter().collect()
    }

    /// # Safety
    /// `device` must be from a list that has not been freed.
    unsafe fn open(library: &'static Library, device: *mut ibv_device, name: &str) -> io::Result<Self> {
        let mut limits = ibv_device_attr::default();
        // SAFETY: each call gets an object that has just been made, and each object its own destructor.
        // The table of calls does not change once the device is open.
        unsafe {
            let context = Owned::new((library.ibv_open_device)(device), library.ibv_close_device)?;
            let domain = Owned::new((library.ibv_alloc_pd)(context.get()), library.ibv_dealloc_pd)?;
            check((library.ibv_query_device)(context.get(), &mut limits))?;
            Ok(Self { name: name.into(), limits, library, calls: *context.get(), domain, context })
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn limits(&self) -> &ibv_device_attr {
        &self.limits
    }

    pub fn port(&self, number: u8) -> Result<ibv_port_attr> {
        let mut port = ibv_port_attr::default();
        // SAFETY: the device is open, and the structure is at least as long as the call takes it to be.
        let code = unsafe { (self.library.ibv_query_port)(self.context.get(), number, &mut port) };
        check(code).map(|()| port).map_err(self.failed_to("describe a port"))
    }

    /// The addresses of all ports.
    pub fn gids(&self) -> Result<Vec<ibv_gid_entry>> {
        let mut gids = vec![ibv_gid_entry::default(); 1024];
        let query = self.library._ibv_query_gid_table;
        // SAFETY: the device is open, and the call is told the number and size of the entries.
        let count =
            unsafe { query(self.context.get(), gids.as_mut_ptr(), gids.len(), 0, size_of_val(&gids[0])) };
        check(count.min(0) as i32).map_err(self.failed_to("list its GIDs"))?;
        gids.truncate(count as usize);
        Ok(gids)
    }

    /// Registrations and queues lock memory, and say only `ENOMEM` or `EPERM` when the limit is in the way.
    pub(super) fn failed_to(&self, action: &str) -> impl FnOnce(io::Error) -> Error {
        move |cause| {
            let failure = format!("RDMA device {} failed to {action}: {cause}", self.name);
            match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
                (Some(libc::ENOMEM | libc::EPERM), Some(limit)) => error!(
                    OutOfMemory,
                    "{failure}; this process may lock only {} KiB, so raise memlock (ulimit -l unlimited, \
                     or docker run --ulimit memlock=-1)",
                    limit >> 10
                ),
                (Some(libc::ENOMEM), None) => error!(OutOfMemory, "{failure}"),
                _ => error!(Device, "{failure}"),
            }
        }
    }
}

pub(super) fn no_list(cause: &io::Error) -> Error {
    if cause.raw_os_error() == Some(libc::ENOSYS) {
        return error!(
            Unavailable,
            "the kernel's RDMA driver is missing; load ib_uverbs and the adapter's module"
        );
    }
    error!(Unavailable, "libibverbs cannot list the RDMA devices: {cause}")
}

pub(super) fn no_device(wanted: Option<&str>, usable: &[String], sysfs: &Path) -> Error {
    match wanted.filter(|_| !usable.is_empty()) {
        Some(name) => error!(Unavailable, "there is no RDMA device {name:?}, only {}", usable.join(", ")),
        None if sysfs.read_dir().is_ok_and(|mut devices| devices.next().is_some()) => error!(
            Unavailable,
            "the kernel has an RDMA device that libibverbs cannot use; install its provider \
             (ibverbs-providers), and give a container /dev/infiniband"
        ),
        None => error!(Unavailable, "there is no RDMA device; `rdma link` should list one"),
    }
}
