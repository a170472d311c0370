//! Stores of embedding tables, and the C ABI through which every binding uses them.

mod call;
mod checkpoints;
mod default;
mod exit;
mod ffi;
mod offer;
mod recstore;
mod registry;
mod server;
mod store;
mod tracing;

use recore_common::contain_panic;
