//! Each transport, between two endpoints of this process.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use recore_common::{Future, Result, spawn};
use recore_engine::AlignedBuffer;
use recore_transfer::{Access, Connection, Direction, Endpoint, Extent, OwnedRegion};
use serde_json::json;

use crate::case::{Case, Column, Unit, size_name};
use crate::plan::Plan;
use crate::system;
use crate::timing::{Latencies, bandwidth};

const LARGEST: usize = 1 << 20;
const SIZES: [usize; 4] = [64, 4 << 10, 64 << 10, LARGEST];
const IN_FLIGHT: usize = 4;
const PATIENCE: Duration = Duration::from_secs(30);

const COLUMNS: &[Column] = &[
    ("round_trip", Unit::Microseconds),
    ("read", Unit::Bandwidth),
    ("write", Unit::Bandwidth),
    ("registered_read", Unit::Bandwidth),
    ("registered_write", Unit::Bandwidth),
];

fn name(transport: &str, size: usize) -> String {
    format!("transport/{transport}/{}", size_name(size))
}

/// The name of the case in which a transport does best.
pub fn largest_messages(transport: &str) -> String {
    name(transport, LARGEST)
}

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    let case =
        |transport, size| Case::new(name(transport, size), COLUMNS, move |_| measure(plan, transport, size));
    ["tcp", "shm", "rdma"].into_iter().flat_map(|transport| SIZES.map(|size| case(transport, size))).collect()
}

fn measure(plan: &Plan, transport: &str, size: usize) -> Result<Vec<f64>> {
    // The token keeps the machine's other users off the port.
    let options = json!({"transport": transport, "token": format!("{:016x}", recore_common::random())});
    let endpoint = || Endpoint::new(serde_json::from_value(options.clone()).expect("they are options"));
    let (near, far) = (endpoint()?, endpoint()?);
    let mut figures = vec![round_trip(plan, &near, &far, size)?];

    let bytes = plan.size.unwrap_or(LARGEST).next_multiple_of(LARGEST);
    system::check_memory(3 * bytes as u64, "--size")?;
    let (local, registered) = (Own::new(&near, bytes, Access::Local)?, Own::new(&far, bytes, Access::Write)?);
    let allocated = far.regions().allocate(bytes, Access::Write)?;
    let listener = far.listen(":0")?;
    let (connection, _far_side) =
        (near.connect(&listener.address().to_string())?, listener.accept(PATIENCE)?);
    for remote in [&allocated, &registered.region] {
        let path = Path { connection: &connection, local: &local.region, remote, bytes };
        // The first use maps or pins the pages.
        path.start(Direction::Write, 0, bytes)?.wait(PATIENCE)?;
        figures.extend([path.rate(plan, Direction::Read, size)?, path.rate(plan, Direction::Write, size)?]);
    }
    Ok(figures)
}

/// The median, in microseconds, from a short request to having copied out a reply of `size`, as a read does.
fn round_trip(plan: &Plan, near: &Arc<Endpoint>, far: &Arc<Endpoint>, size: usize) -> Result<f64> {
    let deadline = || Instant::now() + PATIENCE;
    let listener = far.listen_for_channels(":0")?;
    let mut client = near.open_channel(&listener.address().to_string(), deadline())?;
    let mut server = listener.accept(PATIENCE)?;
    let mut answer = move || {
        server.receive(deadline())?;
        server.reserve_frame(size, deadline())?.fill(1);
        server.send(deadline())
    };
    // It ends when the client does.
    let server = spawn("recore-echo", move || while answer().is_ok() {})?;
    let (mut latencies, mut reply) = (Latencies::new(), vec![0; size]);
    plan.repeat(COLUMNS.len(), || {
        let deadline = deadline();
        latencies.time(|| {
            client.send_from(&[0; 64], deadline)?;
            client.receive(deadline).map(|frame| reply.copy_from_slice(frame))
        })
    })?;
    drop(client);
    _ = server.join();
    Ok(latencies.microseconds(0.5))
}

/// Registered memory that no peer can map, as a program's own arrays are.
struct Own {
    // Dropped in this order.
    region: OwnedRegion,
    _buffer: AlignedBuffer,
}

impl Own {
    #[allow(unsafe_code)]
    fn new(endpoint: &Endpoint, bytes: usize, access: Access) -> Result<Self> {
        let buffer = system::touched(bytes)?;
        // SAFETY: nothing else refers to the buffer. It outlives the region, whose drop waits for transfers.
        let region = unsafe { endpoint.regions().register(buffer.start() as usize, bytes, access) }?;
        Ok(Self { region, _buffer: buffer })
    }
}

/// Two regions of `bytes`, and a way between them.
struct Path<'a> {
    connection: &'a Connection,
    local: &'a OwnedRegion,
    remote: &'a OwnedRegion,
    bytes: usize,
}

impl Path<'_> {
    fn start(&self, direction: Direction, offset: usize, len: usize) -> Result<Arc<Future>> {
        let piece = Extent { local: offset as u64, remote: offset as u64, len: len as u64 };
        self.connection.start_transfer(direction, self.local, self.remote.descriptor(), vec![piece])
    }

    /// In GB/s, going round the regions.
    fn rate(&self, plan: &Plan, direction: Direction, size: usize) -> Result<f64> {
        let (mut in_flight, mut moved, begun) = (VecDeque::new(), 0, Instant::now());
        plan.repeat(COLUMNS.len(), || {
            in_flight.push_back(self.start(direction, moved % self.bytes, size)?);
            moved += size;
            let oldest = if in_flight.len() == IN_FLIGHT { in_flight.pop_front() } else { None };
            oldest.map_or(Ok(()), |oldest| oldest.wait(PATIENCE))
        })?;
        in_flight.iter().try_for_each(|transfer| transfer.wait(PATIENCE))?;
        Ok(bandwidth(moved, begun.elapsed().as_secs_f64()))
    }
}
