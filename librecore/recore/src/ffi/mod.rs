//! The C ABI. Its rules are at the top of `include/recore.h`, which is generated from these files.
//!
//! Entry points take their pointers as the wrappers of `pointers`, which are laid out as raw pointers, and check
//! what can be checked. An entry point is `unsafe` if it also relies on memory that its arguments do not borrow.
#![allow(unsafe_code, non_camel_case_types)]
#![warn(missing_docs)]

mod args;
mod builder;
mod cached_call;
mod guard;
mod pointers;

#[cfg(feature = "arrow")]
mod arrow;
mod cache;
mod call;
mod checkpoint;
#[cfg(feature = "endpoints")]
mod connection;
mod copy;
mod device;
#[cfg(feature = "endpoints")]
mod endpoint;
mod frozen;
mod gradients;
mod hash;
#[cfg(feature = "recstore")]
mod recstore;
#[cfg(feature = "servers")]
mod server;
mod settings;
mod status;
mod store;
mod table;
mod threads;
mod trace;
