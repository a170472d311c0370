//! What a user may choose.

use recore_common::{Result, require};
use serde::{Deserialize, Serialize};

const MAX_QUEUE_PAIRS: u32 = 64;

/// How an endpoint uses RDMA. What is left unset is found.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// An adapter's name, such as `mlx5_0`.
    pub device: Option<String>,
    /// The adapter's port, from 1.
    pub port: Option<u8>,
    /// Which of the port's addresses to use.
    pub gid_index: Option<u8>,
    /// Which of the port's partition keys to use.
    pub pkey_index: u16,
    /// The InfiniBand service level, 0 to 15.
    pub service_level: u8,
    /// The IP traffic class: four times the DSCP, plus the ECN bits.
    pub traffic_class: u8,
    /// How many queue pairs carry a connection's transfers. The smaller of the two sides' numbers holds.
    pub queue_pairs: u32,
    /// How many requests a queue pair holds, if the adapter allows as many.
    pub depth: u32,
    /// A lost packet is sent again after 4.096 µs times two to this power.
    pub ack_timeout: u8,
    /// How often in a row, 0 to 7. Soft-RoCE takes 7 to mean for ever.
    pub retries: u8,
    pub completion: Completion,
}

/// How a connection's thread waits for its adapter.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Completion {
    /// It spins, which takes a core and saves an interrupt.
    Poll,
    /// It sleeps.
    Event,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            device: None,
            port: None,
            gid_index: None,
            pkey_index: 0,
            service_level: 0,
            traffic_class: 0,
            queue_pairs: 2,
            depth: 256,
            ack_timeout: 18,
            retries: 6,
            completion: Completion::Event,
        }
    }
}

impl Settings {
    pub(crate) fn check(&self) -> Result<()> {
        let Self { service_level, queue_pairs, ack_timeout, retries, .. } = *self;
        require!(self.port != Some(0), "RDMA ports are numbered from 1");
        require!(service_level <= 15, "service_level must be 0 to 15, not {service_level}");
        require!(
            (1..=MAX_QUEUE_PAIRS).contains(&queue_pairs),
            "queue_pairs must be 1 to {MAX_QUEUE_PAIRS}, not {queue_pairs}"
        );
        require!(self.depth > 0, "depth must be at least 1");
        require!((1..=31).contains(&ack_timeout), "ack_timeout must be 1 to 31, not {ack_timeout}");
        require!(retries <= 7, "retries must be 0 to 7, not {retries}");
        Ok(())
    }
}
