//! Connections between endpoints.

use std::ffi::c_char;

use recore_common::{Result, Status};
use recore_transfer::{Connection, Descriptor, Direction, Extent, Listener, MAX_EXTENTS};

use super::call::{OwnedFuture, recore_future, to_duration};
use super::endpoint::{recore_bytes, recore_endpoint, recore_region};
use super::guard::guard;
use super::pointers::{In, Out, Owned, borrow, handle};

/// Takes connections at an address.
pub struct recore_listener;
handle!(recore_listener, "listener", Listener<Connection>);

/// Joins two endpoints. Either side may start transfers and send messages.
pub struct recore_connection;
handle!(recore_connection, "connection", Connection);

/// Listens at "HOST:PORT", or at ":PORT" on loopback. Port 0 takes any that is free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_listen(
    endpoint: In<recore_endpoint>,
    address: In<c_char>,
    listener: Out<*mut recore_listener>,
) -> Status {
    guard(|| listener.set_handle(|| endpoint.get()?.listen(address.text("address")?)))
}

/// Gives its "HOST:PORT", for recore_text_free.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_address(
    listener: In<recore_listener>,
    address: Out<*mut c_char>,
) -> Status {
    guard(|| address.set_text(|| Ok(listener.get()?.address().to_string())))
}

/// Gives the next connection that has proved its token, or RECORE_PENDING after `seconds`.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_accept(
    listener: In<recore_listener>,
    seconds: f64,
    connection: Out<*mut recore_connection>,
) -> Status {
    guard(|| connection.set_handle(|| listener.get()?.accept(to_duration(seconds)?)))
}

/// Stops listening, and wakes any thread in recore_listener_accept. Accepted connections stay.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_close(listener: In<recore_listener>) -> Status {
    guard(|| listener.get().map(Listener::close))
}

/// Closes the listener, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_listener_free(listener: Owned<recore_listener>) {
    listener.free();
}

/// Connects to the listener at "HOST:PORT".
#[unsafe(no_mangle)]
pub extern "C" fn recore_endpoint_connect(
    endpoint: In<recore_endpoint>,
    address: In<c_char>,
    connection: Out<*mut recore_connection>,
) -> Status {
    guard(|| connection.set_handle(|| endpoint.get()?.connect(address.text("address")?)))
}

/// Gives JSON for recore_text_free: "transport", "peer", "passed_over" (why not each better transport), "rdma",
/// and "error" (why it has ended, or null).
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_info(
    connection: In<recore_connection>,
    json: Out<*mut c_char>,
) -> Status {
    guard(|| json.set_json(|| Ok(connection.get()?.info())))
}

/// The lists have the local offsets, the remote ones, and the sizes.
///
/// # Safety
/// The lengths are those that the caller gave for the descriptor and the lists.
unsafe fn start(
    connection: In<recore_connection>,
    direction: Direction,
    local: In<recore_region>,
    (descriptor, descriptor_len): (In<u8>, usize),
    ([local_offsets, remote_offsets, sizes], count): ([In<u64>; 3], usize),
) -> Result<OwnedFuture> {
    let remote = Descriptor::parse(borrow!(descriptor, descriptor_len)?)?;
    recore_common::require!(count <= MAX_EXTENTS, "a batch has at most {MAX_EXTENTS} pieces; got {count}");
    let (near, far, sizes) =
        (borrow!(local_offsets, count)?, borrow!(remote_offsets, count)?, borrow!(sizes, count)?);
    let extents = (0..count).map(|at| Extent { local: near[at], remote: far[at], len: sizes[at] }).collect();
    connection.get()?.start_transfer(direction, local.get()?, remote, extents).map(OwnedFuture::detached)
}

/// Starts reading `count` pieces, at most 65,536, from the peer's region into `local`. Piece i is `sizes[i]`
/// bytes, at those offsets. Transfers and their pieces have no order. If one fails after it has started, any
/// of its bytes may have moved, but none moves once its future has ended.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_read(
    connection: In<recore_connection>,
    local: In<recore_region>,
    descriptor: In<u8>,
    descriptor_len: usize,
    local_offsets: In<u64>,
    remote_offsets: In<u64>,
    sizes: In<u64>,
    count: usize,
    future: Out<*mut recore_future>,
) -> Status {
    let (descriptor, lists) = ((descriptor, descriptor_len), ([local_offsets, remote_offsets, sizes], count));
    // SAFETY: each length is paired as in the header.
    guard(|| future.set_handle(|| unsafe { start(connection, Direction::Read, local, descriptor, lists) }))
}

/// As recore_connection_read, but from `local` to the peer's region. Once the future succeeds, they are there.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_write(
    connection: In<recore_connection>,
    local: In<recore_region>,
    descriptor: In<u8>,
    descriptor_len: usize,
    local_offsets: In<u64>,
    remote_offsets: In<u64>,
    sizes: In<u64>,
    count: usize,
    future: Out<*mut recore_future>,
) -> Status {
    let (descriptor, lists) = ((descriptor, descriptor_len), ([local_offsets, remote_offsets, sizes], count));
    // SAFETY: each length is paired as in the header.
    guard(|| future.set_handle(|| unsafe { start(connection, Direction::Write, local, descriptor, lists) }))
}

/// Queues a copy of a message of up to 4 MiB. Messages arrive in order. While the peer has about 8 MiB that it
/// has not received, this waits, and after `seconds` gives RECORE_PENDING and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_send(
    connection: In<recore_connection>,
    message: In<u8>,
    message_len: usize,
    seconds: f64,
) -> Status {
    guard(|| connection.get()?.send(borrow!(message, message_len)?, to_duration(seconds)?))
}

/// Gives the next message, or RECORE_PENDING after `seconds`. Those that came before the peer left still do.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_receive(
    connection: In<recore_connection>,
    seconds: f64,
    message: Out<*mut recore_bytes>,
) -> Status {
    guard(|| message.set_handle(|| connection.get()?.receive(to_duration(seconds)?)))
}

/// Waits, up to the timeout, for the messages that were sent to arrive. Then it ends the connection, and with
/// it the transfers in flight and other threads' waits. RECORE_DEADLINE says that the wait ran out.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_close(connection: In<recore_connection>) -> Status {
    guard(|| connection.get()?.close())
}

/// Closes the connection, and frees the handle.
#[unsafe(no_mangle)]
pub extern "C" fn recore_connection_free(connection: Owned<recore_connection>) {
    connection.free();
}
