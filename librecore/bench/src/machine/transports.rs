//! Each transport, between an initiator and a responder. They may be in this process, or on two hosts.

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use recore_common::{Future, Result, error, require};
use recore_engine::AlignedBuffer;
use recore_transfer::{
    Access, Channel, Connection, Descriptor, Direction, Endpoint, Extent, Listener, OwnedRegion, Transport,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::case::{Case, Column, Unit, size_name};
use crate::plan::Plan;
use crate::system;
use crate::timing::{Latencies, bandwidth};

const LARGEST: usize = 1 << 20;
const SIZES: [usize; 4] = [64, 4 << 10, 64 << 10, LARGEST];
const IN_FLIGHT: usize = 4;
pub const PATIENCE: Duration = Duration::from_secs(30);

pub const COLUMNS: &[Column] = &[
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

/// What one case moves, and how.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Job {
    transport: Transport,
    /// Of a message.
    size: usize,
    /// Of a region.
    bytes: usize,
}

impl Job {
    pub fn all(plan: &Plan, transports: &[Transport]) -> Vec<Self> {
        let bytes = plan.size.unwrap_or(LARGEST).next_multiple_of(LARGEST);
        transports.iter().flat_map(|&transport| SIZES.map(|size| Self { transport, size, bytes })).collect()
    }

    pub fn name(self) -> String {
        name(self.transport.name(), self.size)
    }

    /// A job may have come from a socket.
    pub fn endpoint(self, token: Option<&str>) -> Result<Arc<Endpoint>> {
        let is_valid = SIZES.contains(&self.size) && self.bytes > 0 && self.bytes.is_multiple_of(LARGEST);
        require!(is_valid, "no case has messages of {} bytes in regions of {}", self.size, self.bytes);
        system::check_memory((self.bytes as u64).saturating_mul(3), "--size")?;
        endpoint(self.transport, token)
    }
}

pub fn endpoint(transport: Transport, token: Option<&str>) -> Result<Arc<Endpoint>> {
    Endpoint::new(
        serde_json::from_value(json!({"transport": transport, "token": token})).expect("they are options"),
    )
}

pub fn cases(plan: &Plan) -> Vec<Case<'_>> {
    let jobs = Job::all(plan, &[Transport::Tcp, Transport::Shm, Transport::Rdma]);
    jobs.into_iter().map(|job| Case::new(job.name(), COLUMNS, move |_| within_process(plan, job))).collect()
}

fn within_process(plan: &Plan, job: Job) -> Result<Vec<f64>> {
    // The token keeps the machine's other users off the ports.
    let (token, host) = (format!("{:016x}", recore_common::random()), Ipv4Addr::LOCALHOST);
    let (endpoint, responder) =
        (job.endpoint(Some(&token))?, Responder::new(job, Some(&token), host.into())?);
    thread::scope(|scope| {
        let serving = thread::Builder::new().spawn_scoped(scope, || responder.serve());
        // The connection lasts as long as this does.
        let _serving =
            serving.map_err(|cause| error!(OutOfMemory, "the system refused a thread: {cause}"))?;
        let figures = initiate(plan, job, &endpoint, &host.to_string(), &responder.offer());
        responder.channels.close();
        responder.connections.close();
        figures
    })
}

/// Where an initiator finds a responder, on its host.
#[derive(Serialize, Deserialize)]
pub struct Offer {
    channel_port: u16,
    connection_port: u16,
    /// The descriptors of an allocated region, and of a registered one.
    regions: [Vec<u8>; 2],
}

/// The far side of one job.
pub struct Responder {
    job: Job,
    channels: Listener<Channel>,
    connections: Listener<Connection>,
    allocated: OwnedRegion,
    registered: Own,
}

impl Responder {
    pub fn new(job: Job, token: Option<&str>, host: IpAddr) -> Result<Self> {
        let (endpoint, address) = (job.endpoint(token)?, SocketAddr::new(host, 0).to_string());
        Ok(Self {
            job,
            channels: endpoint.listen_for_channels(&address)?,
            connections: endpoint.listen(&address)?,
            allocated: endpoint.regions().allocate(job.bytes, Access::Write)?,
            registered: Own::new(&endpoint, job.bytes, Access::Write)?,
        })
    }

    pub fn offer(&self) -> Offer {
        Offer {
            channel_port: self.channels.address().port(),
            connection_port: self.connections.address().port(),
            regions: [&self.allocated, &self.registered.region].map(|it| it.descriptor().to_bytes()),
        }
    }

    /// Answers one channel until it ends. Gives the connection that follows, which serves by itself.
    pub fn serve(&self) -> Result<Connection> {
        let mut channel = self.channels.accept(PATIENCE)?;
        let mut answer = || {
            let deadline = Instant::now() + PATIENCE;
            channel.receive(deadline)?;
            channel.reserve_frame(self.job.size, deadline)?.fill(1);
            channel.send(deadline)
        };
        while answer().is_ok() {}
        self.connections.accept(PATIENCE)
    }
}

/// Gives a figure for each of `COLUMNS`.
pub fn initiate(plan: &Plan, job: Job, endpoint: &Endpoint, host: &str, offer: &Offer) -> Result<Vec<f64>> {
    let Job { size, bytes, .. } = job;
    let channel =
        endpoint.open_channel(&format!("{host}:{}", offer.channel_port), Instant::now() + PATIENCE)?;
    let mut figures = vec![round_trip(plan, channel, size)?];
    let local = Own::new(endpoint, bytes, Access::Local)?;
    let connection = endpoint.connect(&format!("{host}:{}", offer.connection_port))?;
    for remote in &offer.regions {
        let path =
            Path { connection: &connection, local: &local.region, remote: Descriptor::parse(remote)?, bytes };
        // The first use maps or pins the pages.
        path.start(Direction::Write, 0, bytes)?.wait(PATIENCE)?;
        figures.extend([path.rate(plan, Direction::Read, size)?, path.rate(plan, Direction::Write, size)?]);
    }
    Ok(figures)
}

/// The median, in microseconds, from a short request to having copied out a reply of `size`, as a read does.
fn round_trip(plan: &Plan, mut channel: Channel, size: usize) -> Result<f64> {
    let (mut latencies, mut reply) = (Latencies::new(), Vec::with_capacity(size));
    plan.repeat(COLUMNS.len(), || {
        let deadline = Instant::now() + PATIENCE;
        latencies.time(|| {
            channel.send_from(&[0; 64], deadline)?;
            channel.receive(deadline).map(|frame| frame.clone_into(&mut reply))
        })
    })?;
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
    remote: Descriptor,
    bytes: usize,
}

impl Path<'_> {
    fn start(&self, direction: Direction, offset: usize, len: usize) -> Result<Arc<Future>> {
        let piece = Extent { local: offset as u64, remote: offset as u64, len: len as u64 };
        self.connection.start_transfer(direction, self.local, self.remote, vec![piece])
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
