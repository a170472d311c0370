//! Calls whose buffers are on a GPU. They run on the host, in pinned mirrors of those buffers.

use std::ffi::{c_char, c_void};

use recore_common::{Status, require};
use recore_copy::Stream;
use recore_copy::gpu::Device;

use super::call::recore_call;
use super::guard::guard;
use super::pointers::{In, Out};

/// Lets any buffer of any part be on `device`: "cuda:N" or "hip:N" (without ":N", the thread's current
/// GPU), or "cpu" for none. `stream` is a cudaStream_t or hipStream_t of it, or null for its default stream.
/// Inputs on the GPU are read after the stream's earlier work, which running or starting the call waits for.
/// recore_call_run queues the outputs' copies on the stream and returns: its later work sees them. After
/// recore_call_start, they are there when the future ends. Buffers in host memory are used as in any call.
#[unsafe(no_mangle)]
pub extern "C" fn recore_call_set_device(
    call: Out<recore_call>,
    device: In<c_char>,
    stream: *mut c_void,
) -> Status {
    guard(|| {
        let (call, name, stream) = (call.get()?, device.text("device")?, Stream(stream as usize));
        require!(name != "cpu" || stream == Stream::default(), "the CPU has no streams; pass null");
        let device = (name != "cpu").then(|| Device::open(name)).transpose()?;
        call.lock().unwrap().set_gpu(device.map(|device| (device, stream)));
        Ok(())
    })
}
