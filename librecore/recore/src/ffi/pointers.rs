//! A C caller's pointers.
//!
//! Rust code cannot make `In`, `Out` or `Owned`: they arrive only as arguments of entry points, whose callers
//! promise that each is null or valid until the call returns, and that no output overlaps another buffer. That
//! promise is the safety argument of their methods, and their lifetime `'call` keeps references from outlasting it.
//! Null, misalignment and impossible lengths are errors.

use std::ffi::{CStr, CString, c_char};
use std::marker::PhantomData;
use std::slice;

use recore_common::{Result, error, require};
use recore_copy::AddressRange;
use recore_copy::gpu::Array;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::guard::{c_string, guard};
use crate::process::fork::Generation;

/// A pointer to read through.
#[repr(transparent)]
pub struct In<'call, T>(*const T, PhantomData<&'call T>);

/// A pointer to write through. Using it consumes it.
#[repr(transparent)]
pub struct Out<'call, T>(*mut T, PhantomData<&'call mut T>);

/// A pointer that the library gave out, and now takes back.
#[repr(transparent)]
pub struct Owned<T>(*mut T);

/// Borrows the array that two of an entry point's arguments give: a pointer, and the length that goes with it.
macro_rules! borrow {
    ($start:ident, $len:ident) => {
        // SAFETY: the header asks that the array have that length.
        unsafe { $start.into_slice(stringify!($start), $len) }
    };
}
pub(super) use borrow;

fn check<T>(what: &str, pointer: *const T, len: usize) -> Result<()> {
    require!(!pointer.is_null(), "{what} is null");
    require!(pointer.is_aligned(), "{what} is not aligned to {} bytes", align_of::<T>());
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| bytes < 1 << 56);
    require!(bytes.is_some(), "{what} has an impossible length of {len}");
    Ok(())
}

/// An array of the caller's that is aligned and not null, and otherwise unproven. It may be on a GPU.
#[derive(Clone, Copy)]
pub struct RawSlice<T> {
    pub address: usize,
    pub len: usize,
    element: PhantomData<T>,
}

impl<T> RawSlice<T> {
    fn new(what: &str, start: *const T, len: usize) -> Result<Self> {
        let start = if len == 0 { std::ptr::dangling() } else { start };
        check(what, start, len).map(|()| Self { address: start as usize, len, element: PhantomData })
    }

    pub fn range(&self) -> AddressRange {
        AddressRange { address: self.address, bytes: self.len * size_of::<T>() }
    }

    /// As a mirror takes it, with the field that holds its address.
    pub fn as_array(&mut self, what: &'static str, is_output: bool) -> (&mut usize, Array) {
        let range = self.range();
        (&mut self.address, Array { what, range, rows: None, is_output })
    }

    /// # Safety
    /// The array is valid, and nothing writes to it, for `'a`.
    pub unsafe fn get<'a>(self) -> &'a [T] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts(self.address as *const T, self.len) }
    }

    /// # Safety
    /// The array is valid and writable, and nothing else uses it, for `'a`.
    pub unsafe fn get_mut<'a>(self) -> &'a mut [T] {
        // SAFETY: as the caller promises.
        unsafe { slice::from_raw_parts_mut(self.address as *mut T, self.len) }
    }
}

impl<'call, T> In<'call, T> {
    pub fn into_raw(self, what: &str, len: usize) -> Result<RawSlice<T>> {
        RawSlice::new(what, self.0, len)
    }

    /// # Safety
    /// `len` is the length that the caller gave for it.
    pub unsafe fn into_slice(self, what: &str, len: usize) -> Result<&'call [T]> {
        // SAFETY: see the module.
        self.into_raw(what, len).map(|raw| unsafe { raw.get() })
    }
}

impl<'call> In<'call, c_char> {
    pub fn text(&self, what: &str) -> Result<&'call str> {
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

impl<'call, T> Out<'call, T> {
    pub fn into_raw(self, what: &str, len: usize) -> Result<RawSlice<T>> {
        RawSlice::new(what, self.0, len)
    }

    /// # Safety
    /// `len` is the length that the caller gave for it.
    pub unsafe fn into_slice(self, what: &str, len: usize) -> Result<&'call mut [T]> {
        // SAFETY: see the module.
        self.into_raw(what, len).map(|raw| unsafe { raw.get_mut() })
    }

    /// # Safety
    /// The header's opaque `T` stands for `U`.
    #[cfg(feature = "arrow")]
    pub unsafe fn cast<U>(self) -> Out<'call, U> {
        Out(self.0.cast(), PhantomData)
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

impl Out<'_, *mut c_char> {
    pub fn set_text(self, make: impl FnOnce() -> Result<String>) -> Result<()> {
        self.set("the pointer for the text", || Ok(c_string(&make()?).into_raw()))
    }

    pub fn set_json<T: Serialize>(self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        self.set_text(|| Ok(serde_json::to_string(&make()?).expect("settings and stats have only text keys")))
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
    type Value: Send + Sync + 'static;
    const NAME: &str;
}

/// Says what an opaque type is called in errors, and what its pointers point to.
macro_rules! handle {
    ($type:ident, $name:literal, $value:ty) => {
        impl super::pointers::Handle for $type {
            type Value = $value;
            const NAME: &str = $name;
        }
    };
}
pub(super) use handle;

struct Boxed<H: Handle> {
    born: Generation,
    value: H::Value,
}

impl<H: Handle> Out<'_, *mut H> {
    pub fn set_handle(self, make: impl FnOnce() -> Result<H::Value>) -> Result<()> {
        let boxed = || Ok(Box::new(Boxed::<H> { born: Generation::current(), value: make()? }));
        self.set("the pointer for the new handle", || boxed().map(|boxed| Box::into_raw(boxed).cast()))
    }
}

impl<'call, H: Handle> In<'call, H> {
    pub fn get(&self) -> Result<&'call H::Value> {
        let boxed = self.0.cast::<Boxed<H>>();
        check(H::NAME, boxed, 1)?;
        // SAFETY: checked; it came from `set_handle`, and the caller has not freed it.
        let boxed = unsafe { &*boxed };
        boxed.born.check().map(|()| &boxed.value)
    }
}

impl<'call, H: Handle> Out<'call, H> {
    /// For a handle that the header does not mark `const`. Its value does its own locking.
    pub fn get(self) -> Result<&'call H::Value> {
        In::<'call, H>(self.0, PhantomData).get()
    }
}

impl<H: Handle> Owned<H> {
    /// A forked child leaks its parent's handles: their memory and threads are not there to free.
    pub fn free(self) {
        if In(self.0, PhantomData).get().is_ok() {
            // SAFETY: it came from `set_handle`, and the caller gives it up.
            let boxed = unsafe { Box::from_raw(self.0.cast::<Boxed<H>>()) };
            guard(|| {
                drop(boxed);
                Ok(())
            });
        }
    }
}
