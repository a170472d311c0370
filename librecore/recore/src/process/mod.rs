//! What the whole process shares, and what forks and exits do to it. Knows no store.

pub mod exit;
pub mod fork;
pub mod registry;
