//! Calls whose buffers are on a GPU. They run on the host, in pinned mirrors of those buffers.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use recore_common::trace::{Layer, Span};
use recore_common::{Future, Result, Status, require};
use recore_copy::Stream;
use recore_copy::gpu::{Device, Mirror};

use super::call::CallHandle;
use super::part::{Buffers, Parts};
use super::pointers::{In, Out};
use super::status::guard;

/// Where a call's buffers may be, and what orders its copies.
pub struct Gpu {
    device: &'static Device,
    stream: Stream,
}

impl Gpu {
    /// The parts must not be used once the mirror has gone.
    fn mirrored(&self, parts: &Parts) -> Result<(Parts, Mirror, Span)> {
        let (span, mut parts) = (parts.span(), parts.clone());
        let copying = Span::child(Layer::Copy, "to_host");
        let Buffers { buffers, arrays } = parts.buffers();
        // SAFETY: the header asks this of the caller's stream and buffers.
        let mirror = unsafe { Mirror::new(self.device, self.stream, &arrays) }?;
        for buffer in buffers {
            // SAFETY: the mirror keeps each buffer's length and alignment, and outlasts the call below.
            unsafe { buffer.move_to(mirror.on_host(buffer.span().address)) };
        }
        drop(copying);
        let span = span.with(|it| parts.describe(it));
        Ok((parts, mirror, span))
    }

    pub fn run(&self, parts: &Parts) -> Result<()> {
        let (mut parts, mirror, span) = self.mirrored(parts)?;
        span.around(|| {
            parts
                .run_in_span()
                .and_then(|()| Span::child(Layer::Copy, "to_device").around(|| mirror.deliver()))
        })
    }

    pub fn start(&self, parts: &Parts) -> Result<Arc<Future>> {
        let (mut parts, mirror, span) = self.mirrored(parts)?;
        span.around(|| match parts {
            Parts::Read(_) => {
                let deliver = mirror.deliver_later()?;
                parts.start(|| Span::child(Layer::Copy, "to_device").around(deliver))
            }
            // Starting copies the inputs, so the mirror can go now.
            _ => parts.start(|| Ok(())),
        })
    }
}

/// Lets any buffer of any part be on `device`: "cuda:N" or "hip:N" (without ":N", the thread's current
/// GPU), or "cpu" for none. `stream` is a cudaStream_t or hipStream_t of it, or null for its default stream.
/// Inputs on the GPU are read after the stream's earlier work, which running or starting the call waits for.
/// recore_call_run queues the outputs' copies on the stream and returns: its later work sees them. After
/// recore_call_start, they are there when the future ends. Buffers in host memory are used as in any call.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_device(
    call: Out<CallHandle>,
    device: In<c_char>,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let (call, stream) = (call.shared(), Stream(stream as usize));
        let (draft, name) = (call.get()?, device.text("device")?);
        require!(name != "cpu" || stream == Stream::default(), "the CPU has no streams; pass null");
        let device = (name != "cpu").then(|| Device::open(name)).transpose()?;
        draft.lock().unwrap().gpu = device.map(|device| Gpu { device, stream });
        Ok(())
    })
}
