//! Endpoints and their regions.

use std::ffi::{c_char, c_void};
use std::sync::Arc;

use recore_common::{Result, Status, error};
use recore_copy::gpu::Device;
use recore_transfer::{Access, Descriptor, Endpoint, OwnedRegion};

use super::guard::guard;
use super::pointers::{In, Out, Owned, borrow, handle};

/// Peers may not use the region.
pub const RECORE_ACCESS_LOCAL: u32 = 0;
/// Peers may read it.
pub const RECORE_ACCESS_READ: u32 = 1;
/// Peers may read and write it.
pub const RECORE_ACCESS_WRITE: u32 = 2;

/// A set of regions, and the settings of the connections through which peers reach them. It lives as long
/// as any of its regions, listeners and connections.
pub struct recore_endpoint;
handle!(recore_endpoint, "endpoint", Arc<Endpoint>);

/// Memory that an endpoint's transfers may use.
pub struct recore_region;
handle!(recore_region, "region", OwnedRegion);

/// A message or a descriptor.
pub struct recore_bytes;
handle!(recore_bytes, "bytes", Vec<u8>);

fn to_access(access: u32) -> Result<Access> {
    match access {
        RECORE_ACCESS_LOCAL => Ok(Access::Local),
        RECORE_ACCESS_READ => Ok(Access::Read),
        RECORE_ACCESS_WRITE => Ok(Access::Write),
        _ => Err(error!(InvalidArgument, "access is {access}, not RECORE_ACCESS_LOCAL, _READ or _WRITE")),
    }
}

/// Makes an endpoint. `options` is a JSON object, which may have:
///   "transport" "shm", "rdma" or "tcp"; or "auto", for the first of those that works with each peer
///   "token"     a secret that both sides must have
///   "insecure"  false; whether other hosts and users may connect without a token
///   "timeout"   30: the seconds that connecting, or one transfer, may take before its connection ends
///   "rdma"      an object of RDMA's settings
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_new(options: In<c_char>, endpoint: Out<*mut recore_endpoint>) -> Status {
    guard(|| endpoint.set_handle(|| Endpoint::new(options.json("options")?)))
}

/// Gives JSON for recore_text_free: "transport", and either "rdma", its devices, or "no_rdma", what is missing.
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_info(endpoint: In<recore_endpoint>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_json(|| Ok(endpoint.get()?.info())))
}

/// Frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_free(endpoint: Owned<recore_endpoint>) {
    endpoint.free();
}

/// Makes a region of the caller's host memory, which must stay valid and writable until the region is closed.
/// `access` is one of RECORE_ACCESS_*.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_endpoint_register(
    endpoint: In<recore_endpoint>,
    data: *mut c_void,
    bytes: usize,
    access: u32,
    region: Out<*mut recore_region>,
) -> Status {
    // SAFETY: the caller promises that, as the comment above asks.
    let register = || unsafe { endpoint.get()?.regions().register(data as usize, bytes, to_access(access)?) };
    guard(|| region.set_handle(register))
}

/// As recore_endpoint_register, for memory of a `device` such as "cuda:0". Only RDMA can use the region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn recore_endpoint_register_device(
    endpoint: In<recore_endpoint>,
    device: In<c_char>,
    data: *mut c_void,
    bytes: usize,
    access: u32,
    region: Out<*mut recore_region>,
) -> Status {
    guard(|| {
        let (regions, device) = (endpoint.get()?.regions(), device.text("device")?);
        let export = || Device::open(device)?.export_dmabuf(data as usize, bytes);
        // SAFETY: the export succeeds only for a GPU's memory.
        region.set_handle(|| unsafe {
            regions.register_device(data as usize, bytes, to_access(access)?, export)
        })
    })
}

/// Makes a region of new zeros at `data`, which peers on this host reach with a plain copy. They stay until the
/// region is freed.
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_allocate(
    endpoint: In<recore_endpoint>,
    bytes: usize,
    access: u32,
    data: Out<*mut c_void>,
    region: Out<*mut recore_region>,
) -> Status {
    let allocate = || {
        let allocated = endpoint.get()?.regions().allocate(bytes, to_access(access)?)?;
        data.set("the pointer for the data", || Ok(allocated.address() as *mut c_void)).map(|()| allocated)
    };
    guard(|| region.set_handle(allocate))
}

/// Gives what a peer needs in order to use the region. Send it by any means, but to no one else.
#[unsafe(no_mangle)]
pub extern "C" fn recore_region_descriptor(
    region: In<recore_region>,
    descriptor: Out<*mut recore_bytes>,
) -> Status {
    guard(|| descriptor.set_handle(|| Ok(region.get()?.descriptor().to_bytes())))
}

/// Gives the bytes of the region that a descriptor describes.
#[unsafe(no_mangle)]
pub extern "C" fn recore_descriptor_size(
    descriptor: In<u8>,
    descriptor_len: usize,
    bytes: Out<u64>,
) -> Status {
    guard(|| bytes.set("bytes", || Ok(Descriptor::parse(borrow!(descriptor, descriptor_len)?)?.len)))
}

/// Refuses new transfers, waits for this side's, and waits for or cuts off its peers'. Nothing can touch the
/// memory after that. An allocated region that a peer has mapped is copied to make it so, so do not write to
/// it meanwhile.
#[unsafe(no_mangle)]
pub extern "C" fn recore_region_close(region: In<recore_region>) -> Status {
    guard(|| region.get()?.close())
}

/// Closes the region, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_region_free(region: Owned<recore_region>) {
    region.free();
}

/// Gives the bytes, which last until the handle is freed.
#[unsafe(no_mangle)]
pub extern "C" fn recore_bytes_data(
    bytes: In<recore_bytes>,
    data: Out<*const u8>,
    len: Out<usize>,
) -> Status {
    guard(|| {
        let bytes = bytes.get()?;
        data.set("the pointer for the data", || len.set("len", || Ok(bytes.len())).map(|()| bytes.as_ptr()))
    })
}

/// Frees the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn recore_bytes_free(bytes: Owned<recore_bytes>) {
    bytes.free();
}
