//! A C caller's pointers.
//!
//! Rust code cannot make these types: they arrive only as arguments of entry points, whose callers
//! promise that each is null or valid, as the header says. That promise is the safety argument of every
//! method here. Null, misalignment and impossible lengths are errors.

use std::ffi::{CStr, CString, c_char, c_void};
use std::slice;

use recore_common::{Result, error, require};
use recore_copy::AddressRange;
use recore_engine::MatrixMut;
use serde::de::DeserializeOwned;

use super::status::{c_string, guard};
use crate::registry::Generation;

/// A pointer to read through.
#[repr(transparent)]
pub struct In<T>(*const T);

/// A pointer to write through.
#[repr(transparent)]
pub struct Out<T>(*mut T);

/// A pointer that the library gave out, and now takes back.
#[repr(transparent)]
pub struct Owned<T>(*mut T);

fn check<T>(what: &str, pointer: *const T, len: usize) -> Result<()> {
    require!(!pointer.is_null(), "{what} is null");
    require!(pointer.is_aligned(), "{what} is not aligned to {} bytes", align_of::<T>());
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes < 1 << 56);
    require!(bytes.is_some(), "{what} has an impossible length of {len}");
    Ok(())
}

/// A checked array of the caller's. It stays valid for as long as the header asks.
#[derive(Clone)]
pub struct Buffer<T> {
    start: *mut T,
    len: usize,
}

// SAFETY: it is an address and a length, and the caller's promise holds on every thread.
unsafe impl<T> Send for Buffer<T> {}

impl<T> Buffer<T> {
    fn new(what: &str, start: *mut T, len: usize) -> Result<Self> {
        let start = if len == 0 { std::ptr::dangling_mut() } else { start };
        check(what, start, len).map(|()| Self { start, len })
    }

    pub fn get<'caller>(&self) -> &'caller [T] {
        // SAFETY: checked above; the caller keeps it valid and unchanged while the call runs.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }
}

/// A checked array of the caller's to write to.
#[derive(Clone)]
pub struct BufferMut<T>(Buffer<T>);

impl<T> BufferMut<T> {
    pub fn get<'caller>(&self) -> &'caller mut [T] {
        // SAFETY: checked; the caller keeps it valid, and apart from other buffers, while the call runs.
        unsafe { slice::from_raw_parts_mut(self.0.start, self.0.len) }
    }
}

impl BufferMut<f32> {
    pub fn matrix<'caller>(
        &self,
        what: &str,
        stride: Option<usize>,
        shape: (usize, usize),
    ) -> Result<MatrixMut<'caller>> {
        // SAFETY: as in `get`, except that only the rows need be apart from other buffers.
        unsafe { MatrixMut::from_raw(what, self.0.start, self.0.len, stride, shape) }
    }
}

/// A buffer of any type, which may be on a GPU.
pub trait Movable {
    fn span(&self) -> AddressRange;

    /// # Safety
    /// `address` is as aligned and as long as the buffer, and valid for as long as the buffer is used.
    unsafe fn move_to(&mut self, address: usize);
}

impl<T> Movable for Buffer<T> {
    fn span(&self) -> AddressRange {
        AddressRange { address: self.start as usize, bytes: self.len * size_of::<T>() }
    }

    unsafe fn move_to(&mut self, address: usize) {
        self.start = address as *mut T;
    }
}

impl<T> Movable for BufferMut<T> {
    fn span(&self) -> AddressRange {
        self.0.span()
    }

    unsafe fn move_to(&mut self, address: usize) {
        self.0.start = address as *mut T;
    }
}

impl<T> In<T> {
    pub fn buffer(self, what: &str, len: usize) -> Result<Buffer<T>> {
        Buffer::new(what, self.0.cast_mut(), len)
    }
}

impl In<*const c_void> {
    /// The same list as numbers, since the memory that it names may be a device's.
    pub fn addresses(self) -> In<usize> {
        In(self.0.cast())
    }
}

impl In<*mut c_void> {
    pub fn addresses(self) -> In<usize> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub fn text(&self, what: &str) -> Result<&str> {
        check(what, self.0, 1)?;
        // SAFETY: not null, and the caller ends its text with a NUL.
        let text = unsafe { CStr::from_ptr(self.0) };
        text.to_str().map_err(|_| error!(InvalidArgument, "{what} is not UTF-8"))
    }

    pub fn json<T: DeserializeOwned>(&self, what: &str) -> Result<T> {
        let invalid = |cause| error!(InvalidArgument, "bad {what}: {cause}");
        // Through a value, so that errors name no position in text that a binding wrote.
        let value: serde_json::Value = serde_json::from_str(self.text(what)?).map_err(invalid)?;
        require!(value.is_object(), "{what} must be a JSON object");
        serde_json::from_value(value).map_err(invalid)
    }
}

impl<T> Out<T> {
    pub fn buffer(self, what: &str, len: usize) -> Result<BufferMut<T>> {
        Buffer::new(what, self.0, len).map(BufferMut)
    }

    /// Checks the pointer before `make` runs, so that a null one refuses the call.
    pub fn set(self, what: &str, make: impl FnOnce() -> Result<T>) -> Result<()> {
        check(what, self.0, 1)?;
        let value = make()?;
        // SAFETY: checked; the caller gave it to be written.
        unsafe { self.0.write(value) };
        Ok(())
    }
}

impl Out<*mut c_char> {
    pub fn set_text(self, make: impl FnOnce() -> Result<String>) -> Result<()> {
        self.set("the pointer for the text", || Ok(c_string(&make()?).into_raw()))
    }
}

impl Owned<c_char> {
    pub fn free_text(self) {
        if !self.0.is_null() {
            // SAFETY: it came from `set_text`, and the caller gives it up.
            drop(unsafe { CString::from_raw(self.0) });
        }
    }
}

/// An opaque type of the header.
pub trait Handle {
    type Value: Send + Sync;
    const NAME: &str;
}

struct Boxed<H: Handle> {
    born: Generation,
    value: H::Value,
}

impl<H: Handle> Out<*mut H> {
    pub fn set_handle(self, make: impl FnOnce() -> Result<H::Value>) -> Result<()> {
        let boxed = || Ok(Box::new(Boxed::<H> { born: Generation::watched(), value: make()? }));
        self.set("the pointer for the new handle", || boxed().map(|boxed| Box::into_raw(boxed).cast()))
    }
}

impl<H: Handle> In<H> {
    pub fn get(&self) -> Result<&H::Value> {
        let boxed = self.0.cast::<Boxed<H>>();
        check(H::NAME, boxed, 1)?;
        // SAFETY: checked; it came from `set_handle`, and the caller has not freed it.
        let boxed = unsafe { &*boxed };
        boxed.born.check().map(|()| &boxed.value)
    }
}

impl<H: Handle> Out<H> {
    /// For a handle that the header does not mark `const`. Its value does its own locking.
    pub fn shared(self) -> In<H> {
        In(self.0)
    }
}

impl<H: Handle> Owned<H> {
    /// A forked child leaks its parent's handles: their memory and threads are not there to free.
    pub fn free(self) {
        if In(self.0).get().is_ok() {
            // SAFETY: it came from `set_handle`, and the caller gives it up.
            let boxed = unsafe { Box::from_raw(self.0.cast::<Boxed<H>>()) };
            guard(|| {
                drop(boxed);
                Ok(())
            });
        }
    }
}
