//! What a member's threads share, under one lock.

mod epochs;
mod leases;
mod links;
mod member;
mod mutations;
mod serving;
mod term;

pub use member::Member;
pub use term::LEASE;
