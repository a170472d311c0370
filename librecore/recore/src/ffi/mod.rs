//! The C ABI. Its rules are at the top of `include/recore.h`, which is generated from these files.
//!
//! Entry points take their pointers as the wrappers of `pointers`, which are laid out as raw pointers.
//! Those check what can be checked, and hold all the `unsafe` of following a caller's pointer.
#![allow(unsafe_code, non_camel_case_types)]

mod call;
mod checkpoint;
mod connection;
mod copy;
mod device;
mod endpoint;
mod gradients;
mod part;
mod pointers;
mod recstore;
mod server;
mod settings;
mod status;
mod store;
mod table;
mod trace;
