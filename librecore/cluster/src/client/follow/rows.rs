//! Making a follower's rows what the servers' are.

use std::sync::{Arc, Mutex};

use recore_common::{Result, cores};
use recore_engine::{Backend, Keys, LocalCopy, Lookup, MatrixMut, Missing, TableHandle, mix, on_threads};

use crate::client::Client;

/// The rows that one call reads, and the calls of one round, which is short beside the time between polls.
const BATCH_BYTES: usize = 1 << 20;
const ROUND_BATCHES: usize = 16;

const MAX_THREADS: usize = 4;

/// One table on both sides.
pub struct TablePair {
    pub remote: Arc<TableHandle>,
    pub local: Arc<TableHandle>,
}

impl TablePair {
    fn batch_keys(&self) -> usize {
        BATCH_BYTES.div_ceil(8 + 4 * self.remote.width())
    }

    pub fn round_keys(&self) -> usize {
        ROUND_BATCHES * self.batch_keys()
    }

    /// A key may repeat. Only one thread has it, so that its row never goes back to an older value.
    pub fn copy_rows(&self, client: &Client, copy: &LocalCopy, keys: &[u64]) -> Result<()> {
        let threads = (keys.len() / self.batch_keys() / 2).clamp(1, cores().min(MAX_THREADS));
        let mut shares = vec![Vec::new(); threads];
        keys.iter().for_each(|&key| shares[(mix(key) as u32 as usize * threads) >> 32].push(key));
        let shares = Mutex::new(shares.iter());
        on_threads(threads, || {
            let own = std::iter::from_fn(|| shares.lock().unwrap().next());
            own.flat_map(|keys| keys.chunks(self.batch_keys()))
                .try_for_each(|keys| self.copy_batch(client, copy, keys))
        })
    }

    fn copy_batch(&self, client: &Client, copy: &LocalCopy, keys: &[u64]) -> Result<()> {
        let Self { remote, local } = self;
        let (shape, mut found) = ((keys.len(), remote.width()), vec![0; keys.len()]);
        let mut rows = vec![0.0; shape.0 * shape.1];
        let out = MatrixMut::new("rows", &mut rows, shape)?;
        let mut lookup = Lookup::new(remote.clone(), Keys::new(keys, None, None)?, Missing::Zeros, out)?;
        lookup.is_scan = true;
        client.lookup(vec![lookup.with_found(&mut found)?])?;
        let (mut present, mut gone) = (Vec::with_capacity(keys.len()), Vec::new());
        for (at, &key) in keys.iter().enumerate() {
            if found[at] == 0 {
                gone.push(key);
                continue;
            }
            if !gone.is_empty() {
                rows.copy_within(at * shape.1..(at + 1) * shape.1, present.len() * shape.1);
            }
            present.push(key);
        }
        copy.write(local, &present, &rows[..present.len() * shape.1])?;
        copy.delete(local, &gone)
    }
}
