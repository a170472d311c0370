//! The index of the rows that are on disk.

mod index;
mod pages;

pub use index::{ColdEntry, ColdIndex};
pub use pages::{Page, Pages};
