//! The order of work on the cache's slots, across streams. The host waits for none of it.

use recore_common::Result;
use recore_copy::Stream;
use recore_copy::gpu::{Driver, Event};

/// As a readers-writer lock: reads may overlap one another, and a write overlaps nothing.
pub struct Order {
    driver: Driver,
    last_write: Event,
    /// The last read on each stream since that.
    reads: Vec<(Stream, Event)>,
}

impl Order {
    pub fn new(driver: Driver) -> Result<Self> {
        Ok(Self { driver, last_write: Event::new(driver, false)?, reads: Vec::new() })
    }

    /// Has the stream's later work wait for all reads and writes so far.
    pub fn precede(&self, stream: Stream) -> Result<()> {
        self.events().try_for_each(|event| event.precede(stream))
    }

    /// `queue` may fail after queuing some of its work.
    pub fn read<R>(&mut self, stream: Stream, queue: impl FnOnce() -> Result<R>) -> Result<R> {
        self.last_write.precede(stream)?;
        let at = self.reads.iter().position(|(other, _)| *other == stream);
        if at.is_none() {
            self.reads.retain(|(_, event)| event.is_reached() != Ok(true));
            self.reads.push((stream, Event::new(self.driver, false)?));
        }
        let event = &self.reads[at.unwrap_or(self.reads.len() - 1)].1;
        // One handle may name two streams: a per-thread default stream, or one that was made anew.
        event.precede(stream)?;
        let queued = queue();
        event.record(stream).and(queued)
    }

    /// Likewise.
    pub fn write<R>(&mut self, stream: Stream, queue: impl FnOnce() -> Result<R>) -> Result<R> {
        self.precede(stream)?;
        let queued = queue();
        self.last_write.record(stream)?;
        self.reads.clear();
        queued
    }

    /// This one does wait.
    pub fn wait(&self) -> Result<()> {
        self.events().try_for_each(Event::wait)
    }

    fn events(&self) -> impl Iterator<Item = &Event> {
        self.reads.iter().map(|(_, event)| event).chain([&self.last_write])
    }
}
