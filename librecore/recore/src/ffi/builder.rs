//! A call that is put together part by part, and whose arrays may be on a GPU.

use std::sync::Arc;

use recore_common::trace::{Layer, Span};
use recore_common::{Future, Result, error, require};
use recore_copy::gpu::{Array, Event, Mirror};

use super::args::{self, Gpu, Kind, TableArgs};
use super::cached_call;

#[derive(Default)]
pub struct CallBuilder {
    /// All of one kind and one store.
    parts: Vec<TableArgs>,
    gpu: Option<Gpu>,
}

impl CallBuilder {
    pub fn add(&mut self, part: TableArgs) -> Result<()> {
        if let Some(last) = self.parts.last() {
            last.table.check_same_store(&part.table)?;
            require!(last.kind == part.kind, "a call's parts must all be of one kind; make a second call");
        }
        self.parts.push(part);
        Ok(())
    }

    pub fn last(&mut self) -> Result<&mut TableArgs> {
        let last = self.parts.last_mut();
        last.ok_or_else(|| error!(InvalidArgument, "the call has no parts yet; add one first"))
    }

    pub fn set_gpu(&mut self, gpu: Option<Gpu>) {
        self.gpu = gpu;
    }

    pub fn is_read(&self) -> bool {
        self.parts.first().is_some_and(|part| part.kind == Kind::Read)
    }

    /// # Safety
    /// The arrays, and any stream, are as the header asks for `recore_call_run`.
    pub unsafe fn run(&self) -> Result<()> {
        // SAFETY: as the caller promises. The mirror outlasts the call.
        unsafe {
            match (&self.parts[..], self.gpu) {
                ([], _) => Ok(()),
                (parts, None) => args::run_traced(parts),
                (parts, Some(gpu)) if cached_call::run(parts, gpu)? => Ok(()),
                (parts, Some(gpu)) => {
                    let (parts, mirror, span) = mirror(parts, gpu)?;
                    span.around(|| args::run(&parts).and_then(|()| to_device(|| mirror.deliver())))
                }
            }
        }
    }

    /// # Safety
    /// The keys and offsets, and any stream, are as the header asks for `recore_call_run`.
    pub unsafe fn prefetch(&self) -> Result<()> {
        require!(self.parts.is_empty() || self.is_read(), "only a read can be prefetched");
        // SAFETY: as the caller promises.
        if self.parts.is_empty() { Ok(()) } else { unsafe { cached_call::prefetch(&self.parts, self.gpu) } }
    }

    /// # Safety
    /// The arrays, and any stream, are as the header asks for `recore_call_start`.
    pub unsafe fn start(&self) -> Result<Arc<Future>> {
        // SAFETY: as the caller promises. A read's mirror goes with the call. Others have only inputs, which
        // starting copies.
        unsafe {
            match (&self.parts[..], self.gpu) {
                ([], _) => Ok(Arc::new(Future::finished())),
                (parts, None) => args::traced(parts, args::span(parts), || args::start(parts, || Ok(()))),
                (parts, Some(gpu @ (device, stream))) if cached_call::run(parts, gpu)? => {
                    let done = Event::new(device.driver(), true)?;
                    done.record(stream)?;
                    match self.is_read() {
                        true => parts[0].table.store().start_waiting(move || done.wait()),
                        false => done.wait().map(|()| Arc::new(Future::finished())),
                    }
                }
                (parts, Some(gpu)) => {
                    let (parts, mirror, span) = mirror(parts, gpu)?;
                    span.around(|| match self.is_read() {
                        true => {
                            mirror.deliver_later().and_then(|copy| args::start(&parts, || to_device(copy)))
                        }
                        false => args::start(&parts, || Ok(())),
                    })
                }
            }
        }
    }
}

fn to_device(copy: impl FnOnce() -> Result<()>) -> Result<()> {
    Span::child(Layer::Copy, "to_device").around(copy)
}

/// Begins the call's trace, and gives the parts with pinned host memory in place of their arrays on the GPU. They
/// must not be used once the mirror has gone.
///
/// # Safety
/// As for `Mirror::new`.
unsafe fn mirror(parts: &[TableArgs], (device, stream): Gpu) -> Result<(Vec<TableArgs>, Mirror, Span)> {
    let (mut span, mut parts) = (args::span(parts), parts.to_vec());
    let copying = Span::child(Layer::Copy, "to_host");
    let (addresses, arrays): (Vec<_>, Vec<_>) = parts.iter_mut().flat_map(arrays_of).unzip();
    // SAFETY: as the caller promises.
    let mirror = unsafe { Mirror::new(device, stream, &arrays) }?;
    addresses.into_iter().for_each(|address| *address = mirror.on_host(*address));
    drop(copying);
    // SAFETY: the mirror keeps each array's length and alignment. It may be gone when the span ends.
    span.add_tables(|| unsafe { args::describe(&parts) });
    Ok((parts, mirror, span))
}

/// Each of the part's arrays, with the field that holds its address.
fn arrays_of(part: &mut TableArgs) -> impl Iterator<Item = (&mut usize, Array)> {
    let (is_read, bytes) = (part.kind == Kind::Read, |floats: usize| floats.saturating_mul(size_of::<f32>()));
    let mut rows = part.rows.as_array(part.kind.rows_name(), is_read);
    rows.1.rows = part.stride.map(|stride| (bytes(part.table.handle().width()), bytes(stride)));
    let arrays = [
        Some(part.keys.as_array("keys", false)),
        part.bags.as_mut().map(|(offsets, _)| offsets.as_array("offsets", false)),
        part.weights.as_mut().map(|weights| weights.as_array("weights", false)),
        Some(rows),
        part.state.as_mut().map(|state| state.as_array("state", is_read)),
        part.found.as_mut().map(|found| found.as_array("found", true)),
    ];
    arrays.into_iter().flatten()
}
