//! Connections between endpoints.

use std::ffi::c_char;

use recore_common::{Result, Status};
use recore_transfer::{Connection, Descriptor, Direction, Extent, Listener, MAX_EXTENTS};

use super::call::{FutureHandle, Started, time_of};
use super::endpoint::{BytesHandle, EndpointHandle, RegionHandle};
use super::pointers::{Handle, In, Out, Owned};
use super::status::guard;

/// Takes connections at an address.
pub struct ListenerHandle;

impl Handle for ListenerHandle {
    type Value = Listener<Connection>;
    const NAME: &str = "listener";
}

/// Joins two endpoints. Either side may start transfers and send messages.
pub struct ConnectionHandle;

impl Handle for ConnectionHandle {
    type Value = Connection;
    const NAME: &str = "connection";
}

/// Listens at "HOST:PORT", or at ":PORT" on loopback. Port 0 takes any that is free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_listen(
    endpoint: In<EndpointHandle>,
    address: In<c_char>,
    listener: Out<*mut ListenerHandle>,
) -> Status {
    guard(|| listener.set_handle(|| endpoint.get()?.listen(address.text("address")?)))
}

/// Gives its "HOST:PORT", for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_address(listener: In<ListenerHandle>, address: Out<*mut c_char>) -> Status {
    guard(|| address.set_text(|| Ok(listener.get()?.address().to_string())))
}

/// Gives the next connection that has proved its token, or RECORE_PENDING after `seconds`.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_accept(
    listener: In<ListenerHandle>,
    seconds: f64,
    connection: Out<*mut ConnectionHandle>,
) -> Status {
    guard(|| connection.set_handle(|| listener.get()?.accept(time_of(seconds)?)))
}

/// Stops listening, and wakes any thread in recore_listener_accept. Accepted connections stay.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_close(listener: In<ListenerHandle>) -> Status {
    guard(|| listener.get().map(Listener::close))
}

/// Closes the listener, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_free(listener: Owned<ListenerHandle>) {
    listener.free();
}

/// Connects to the listener at "HOST:PORT".
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_connect(
    endpoint: In<EndpointHandle>,
    address: In<c_char>,
    connection: Out<*mut ConnectionHandle>,
) -> Status {
    guard(|| connection.set_handle(|| endpoint.get()?.connect(address.text("address")?)))
}

/// Gives JSON for recore_text_free: "transport", "peer", "passed_over" (why not each better transport), "rdma",
/// and "error" (why it has ended, or null).
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_info(connection: In<ConnectionHandle>, json: Out<*mut c_char>) -> Status {
    guard(|| json.set_text(|| Ok(connection.get()?.info().to_string())))
}

fn start(
    connection: In<ConnectionHandle>,
    direction: Direction,
    local: In<RegionHandle>,
    (descriptor, descriptor_len): (In<u8>, usize),
    ([local_offsets, remote_offsets, sizes], count): ([In<u64>; 3], usize),
) -> Result<Started> {
    let remote = Descriptor::parse(descriptor.buffer("descriptor", descriptor_len)?.get())?;
    recore_common::require!(count <= MAX_EXTENTS, "a batch has at most {MAX_EXTENTS} pieces; got {count}");
    let local_offsets = local_offsets.buffer("local_offsets", count)?.get();
    let remote_offsets = remote_offsets.buffer("remote_offsets", count)?.get();
    let sizes = sizes.buffer("sizes", count)?.get();
    let piece = |at: usize| Extent { local: local_offsets[at], remote: remote_offsets[at], len: sizes[at] };
    let pieces = (0..count).map(piece).collect();
    connection.get()?.start_transfer(direction, local.get()?, remote, pieces).map(Started::detached)
}

/// Starts reading `count` pieces, at most 65,536, from the peer's region into `local`. Piece i is `sizes[i]`
/// bytes, at those offsets. Transfers and their pieces have no order. If one fails after it has started, any
/// of its bytes may have moved, but none moves once its future has ended.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_read(
    connection: In<ConnectionHandle>,
    local: In<RegionHandle>,
    descriptor: In<u8>,
    descriptor_len: usize,
    local_offsets: In<u64>,
    remote_offsets: In<u64>,
    sizes: In<u64>,
    count: usize,
    future: Out<*mut FutureHandle>,
) -> Status {
    let pieces = ([local_offsets, remote_offsets, sizes], count);
    guard(|| {
        future.set_handle(|| start(connection, Direction::Read, local, (descriptor, descriptor_len), pieces))
    })
}

/// As recore_connection_read, but from `local` to the peer's region. Once the future succeeds, they are there.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_write(
    connection: In<ConnectionHandle>,
    local: In<RegionHandle>,
    descriptor: In<u8>,
    descriptor_len: usize,
    local_offsets: In<u64>,
    remote_offsets: In<u64>,
    sizes: In<u64>,
    count: usize,
    future: Out<*mut FutureHandle>,
) -> Status {
    let pieces = ([local_offsets, remote_offsets, sizes], count);
    guard(|| {
        future.set_handle(|| start(connection, Direction::Write, local, (descriptor, descriptor_len), pieces))
    })
}

/// Queues a copy of a message of up to 4 MiB. Messages arrive in order. While the peer has about 8 MiB that it
/// has not received, this waits, and after `seconds` gives RECORE_PENDING and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_send(
    connection: In<ConnectionHandle>,
    message: In<u8>,
    message_len: usize,
    seconds: f64,
) -> Status {
    guard(|| connection.get()?.send(message.buffer("message", message_len)?.get(), time_of(seconds)?))
}

/// Gives the next message, or RECORE_PENDING after `seconds`. Those that came before the peer left still do.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_receive(
    connection: In<ConnectionHandle>,
    seconds: f64,
    message: Out<*mut BytesHandle>,
) -> Status {
    guard(|| message.set_handle(|| connection.get()?.receive(time_of(seconds)?)))
}

/// Waits, up to the timeout, for the messages that were sent to arrive. Then it ends the connection, and with
/// it the transfers in flight and other threads' waits. RECORE_DEADLINE says that the wait ran out.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_close(connection: In<ConnectionHandle>) -> Status {
    guard(|| connection.get()?.close())
}

/// Closes the connection, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_free(connection: Owned<ConnectionHandle>) {
    connection.free();
}
