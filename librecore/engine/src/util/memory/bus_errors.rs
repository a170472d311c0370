//! Outliving SIGBUS, which a read of a mapped file gets if the file has been cut short or its disk fails.
//!
//! The handler puts zeros in place of the whole mapping and notes that, so the read ends, and its call then fails.
//! A signal for any other address goes to the handler that was there before.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};
use std::sync::{Once, OnceLock};
use std::{iter, mem, ptr};

use memmap2::Mmap;

/// A mapping that no read can crash on.
pub struct GuardedMap {
    entry: &'static Entry,
    map: Mmap,
}

/// In a list that only grows, since the handler can take no lock. Entries are reused.
#[derive(Default)]
struct Entry {
    is_taken: AtomicBool,
    /// It is zero while `len` changes.
    start: AtomicUsize,
    len: AtomicUsize,
    has_faulted: AtomicBool,
    next: AtomicPtr<Entry>,
}

static FIRST: AtomicPtr<Entry> = AtomicPtr::new(ptr::null_mut());
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

fn entries() -> impl Iterator<Item = &'static Entry> {
    // SAFETY: the list holds only leaked entries.
    let follow = |link: &AtomicPtr<Entry>| unsafe { link.load(SeqCst).as_ref() };
    iter::successors(follow(&FIRST), move |entry| follow(&entry.next))
}

fn take_entry() -> &'static Entry {
    entries().find(|entry| !entry.is_taken.swap(true, SeqCst)).unwrap_or_else(|| {
        let entry: &Entry = Box::leak(Box::new(Entry { is_taken: true.into(), ..Entry::default() }));
        _ = FIRST.fetch_update(SeqCst, SeqCst, |first| {
            entry.next.store(first, SeqCst);
            Some(ptr::from_ref(entry).cast_mut())
        });
        entry
    })
}

impl GuardedMap {
    pub fn new(map: Mmap) -> Self {
        static INSTALLED: Once = Once::new();
        INSTALLED.call_once(install);
        let entry = take_entry();
        entry.has_faulted.store(false, SeqCst);
        entry.len.store(map.len(), SeqCst);
        entry.start.store(map.as_ptr().addr(), SeqCst);
        Self { entry, map }
    }

    pub fn map(&self) -> &Mmap {
        &self.map
    }

    /// If so, it reads as zeros from now on.
    pub fn has_faulted(&self) -> bool {
        self.entry.has_faulted.load(SeqCst)
    }
}

impl Drop for GuardedMap {
    /// Before the mapping goes, since another may then get its addresses.
    fn drop(&mut self) {
        self.entry.start.store(0, SeqCst);
        self.entry.is_taken.store(false, SeqCst);
    }
}

fn install() {
    // SAFETY: zeros are a valid `sigaction`, and the handler does only what a signal handler may.
    unsafe {
        let (mut previous, mut action): (libc::sigaction, libc::sigaction) = mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut previous);
        _ = PREVIOUS.set(previous);
        action.sa_sigaction = on_bus_error as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

unsafe extern "C" fn on_bus_error(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel's `info` is valid. It has an address unless a process sent the signal.
    let (code, address) =
        unsafe { ((*info).si_code, ((*info).si_code > 0).then(|| (*info).si_addr().addr())) };
    if let Some((entry, start, len)) = address.and_then(find) {
        // An early warning of bad memory may come to any thread. A read of that page will fault by itself.
        if code == libc::BUS_MCEERR_AO || replace_with_zeros(entry, start, len) {
            return;
        }
    }
    let Some(previous) = PREVIOUS.get() else { return };
    // SAFETY: the previous handler is called with the arguments that its flags ask for.
    unsafe {
        match previous.sa_sigaction {
            libc::SIG_DFL | libc::SIG_IGN => {
                libc::sigaction(signal, previous, ptr::null_mut());
                libc::raise(signal);
            }
            handler if previous.sa_flags & libc::SA_SIGINFO != 0 => {
                mem::transmute::<usize, extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void)>(handler)(
                    signal, info, context,
                )
            }
            handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
        }
    }
}

/// The guarded mapping that has the address, with its start and length.
fn find(address: usize) -> Option<(&'static Entry, usize, usize)> {
    entries().find_map(|entry| {
        let (start, len) = (entry.start.load(SeqCst), entry.len.load(SeqCst));
        let has_it = start != 0 && address.wrapping_sub(start) < len && entry.start.load(SeqCst) == start;
        has_it.then_some((entry, start, len))
    })
}

/// Says whether it did.
fn replace_with_zeros(entry: &Entry, start: usize, len: usize) -> bool {
    entry.has_faulted.store(true, SeqCst);
    let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the thread that faulted is borrowing the mapping, so those addresses are still its own.
    unsafe { libc::mmap(start as *mut c_void, len, libc::PROT_READ, flags, -1, 0) != libc::MAP_FAILED }
}
