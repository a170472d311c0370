//! An endpoint's adapters, and their handshake: choose a rail, make queue pairs, connect them, and try them.
//!
//! The sides exchange each step's result, so they fail together and can try another transport.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use recore_common::{Error, Result, Status, bail, error, random};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::link::{Link, Queues};
use super::messages::{Messages, RECEIVE_SLOTS, SEND_SLOTS};
use super::port::Port;
use super::probe::{Probe, ProbeTarget};
use super::rails::{self, Rail};
use super::settings::Settings;
use super::transfers::{CHUNK, Transfers};
use super::verbs::abi::{IBV_MTU_256, IBV_MTU_4096, ibv_device_attr, ibv_qp_attr};
use super::verbs::{CompletionQueue, Device, QueuePair};
use crate::net::{ConnectionState, Handshake};

/// Ports are looked up anew for each connection, since links come and go.
pub struct Fabric {
    settings: Settings,
    devices: Vec<Arc<Device>>,
    /// Chooses among rails that are equally good.
    turns: AtomicUsize,
}

#[derive(Serialize, Deserialize)]
struct Offer {
    rails: Vec<Rail>,
    queue_pairs: u32,
    turn: usize,
}

/// What a side tells the other of its queue pairs.
#[derive(Clone, Serialize, Deserialize)]
struct PeerInfo {
    numbers: Vec<u32>,
    first_packet: u32,
    /// How many reads may be under way at it.
    reads: u8,
    probe: ProbeTarget,
}

struct LocalQueues {
    queues: Queues,
    completions: Arc<CompletionQueue>,
    probe: Probe,
    depth: u32,
    peer_info: PeerInfo,
}

impl Fabric {
    pub fn open(settings: &Settings) -> Result<Self> {
        let devices = Device::open_all(settings.device.as_deref())?;
        Port::find(&devices, settings)?;
        // A host's processes should not all begin with the same adapter.
        Ok(Self { settings: settings.clone(), devices, turns: (std::process::id() as usize).into() })
    }

    /// The ports that it could use now.
    pub fn info(&self) -> Value {
        let describe = |Port { rail, gid_index, .. }| {
            json!({
                "device": rail.device,
                "port": rail.port,
                "gid_index": gid_index,
                "gid": rail.gid,
                "network": rail.network,
                "gigabits": rail.gigabits,
            })
        };
        Port::find(&self.devices, &self.settings).unwrap_or_default().into_iter().map(describe).collect()
    }

    /// Both sides run this at once. It succeeds only once data has crossed in both directions.
    pub fn establish(&self, handshake: &mut Handshake, state: Arc<ConnectionState>) -> Result<Link> {
        let (settings, turn) = (&self.settings, self.turns.fetch_add(1, Relaxed));
        let offer = |ports: &Vec<Port>| {
            let rails = ports.iter().map(|port| port.rail.clone()).collect();
            Offer { rails, queue_pairs: settings.queue_pairs, turn }
        };
        let (ports, theirs) = handshake.exchange_summary(Port::find(&self.devices, settings), offer)?;
        let (near, far) = choose(&offer(&ports), &theirs, handshake.is_client())?;
        let (port, peer) = (&ports[near], &theirs.rails[far]);
        let pair_count = theirs.queue_pairs.clamp(1, settings.queue_pairs);
        let mtu = port.rail.mtu.min(peer.mtu).clamp(IBV_MTU_256, IBV_MTU_4096);

        let local = LocalQueues::new(port, peer, pair_count, settings);
        let (local, peer_info) = handshake.exchange_summary(local, |local| local.peer_info.clone())?;
        let reads = peer_info.reads.min(local.peer_info.reads).max(1);
        let path = ibv_qp_attr {
            ah_attr: port.address_of(peer, settings),
            path_mtu: mtu,
            timeout: settings.ack_timeout,
            retry_cnt: settings.retries,
            max_rd_atomic: reads,
            max_dest_rd_atomic: reads,
            sq_psn: local.peer_info.first_packet,
            rq_psn: peer_info.first_packet,
            ..<_>::default()
        };
        let on_path = |cause| {
            let ends =
                [&port.rail, peer].map(|rail| format!("{} ({})", rail.device, rail.gid.to_canonical()));
            error!(Unavailable, "{} does not reach {}: {cause}", ends[0], ends[1])
        };
        let pairs: Vec<_> = local.queues.pairs().collect();
        handshake.confirm(connect(&pairs, &peer_info.numbers, &path).map_err(on_path))?;

        let deadline = handshake.deadline();
        let pause = || handshake.pause(deadline);
        let tried = local.probe.read(peer_info.probe, &pairs, &local.completions, pause).map_err(on_path);
        let info = json!({
            "device": port.rail.device,
            "port": port.rail.port,
            "gid_index": port.gid_index,
            "gid": port.rail.gid,
            "network": port.rail.network,
            "peer_device": peer.device,
            "peer_gid": peer.gid,
            "mtu": 128 << mtu,
            "queue_pairs": pair_count,
            "depth": local.depth,
            "completion": settings.completion,
        });
        let link =
            tried.and_then(|()| Link::new(local.queues, local.completions, settings.completion, state, info));
        handshake.confirm(link)
    }
}

/// This side's rail and the peer's. Both sides have the same offers, so they fail together here too.
fn choose(mine: &Offer, theirs: &Offer, is_client: bool) -> Result<(usize, usize)> {
    let pair = match is_client {
        true => rails::pair(&mine.rails, &theirs.rails, mine.turn),
        false => rails::pair(&theirs.rails, &mine.rails, theirs.turn).map(|(far, near)| (near, far)),
    };
    pair.ok_or_else(|| {
        let [mine, theirs] =
            [mine, theirs].map(|it| it.rails.iter().map(|rail| rail.network).collect::<Vec<_>>());
        error!(Unavailable, "this side is on {mine:?} and the peer on {theirs:?}; set device or gid_index")
    })
}

fn connect(pairs: &[&QueuePair], peers: &[u32], path: &ibv_qp_attr) -> Result<()> {
    if pairs.len() != peers.len() {
        bail!(Disconnected, "the peer made {} queue pairs, not {}", peers.len(), pairs.len());
    }
    pairs.iter().zip(peers).try_for_each(|(pair, &peer)| pair.connect(path, peer))
}

impl LocalQueues {
    fn new(port: &Port, peer: &Rail, pair_count: u32, settings: &Settings) -> Result<Self> {
        let (device, limits) = (&port.device, port.device.limits());
        let depth = clamp_depth(settings.depth, pair_count, limits);
        let completions = CompletionQueue::new(device, pair_count * depth + SEND_SLOTS + RECEIVE_SLOTS)?;
        let pair = |sends, receives| {
            QueuePair::new(&completions, (port.rail.port, settings.pkey_index), sends, receives)
        };
        let (depth, pairs) = deepest(depth, |depth| (0..pair_count).map(|_| pair(depth, 1)).collect())?;
        let chunk = port.rail.largest_request.min(peer.largest_request).clamp(4096, CHUNK);
        let messages = Messages::new(device, pair(SEND_SLOTS, RECEIVE_SLOTS)?)?;
        let queues = Queues { transfers: Transfers::new(pairs, depth, chunk), messages };

        let probe = Probe::new(device, queues.pairs().count(), random() as u32)?;
        let peer_info = PeerInfo {
            numbers: queues.pairs().map(QueuePair::number).collect(),
            // 24 bits, which a stray packet of an earlier connection is unlikely to match.
            first_packet: random() as u32 >> 8,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).try_into().unwrap_or(u8::MAX),
            probe: probe.target,
        };
        Ok(Self { queues, completions, probe, depth, peer_info })
    }
}

/// On a failure every request completes, signalled or not, so the completion queue must hold them all.
fn clamp_depth(wanted: u32, pair_count: u32, limits: &ibv_device_attr) -> u32 {
    let completions = (limits.max_cqe as u32).saturating_sub(SEND_SLOTS + RECEIVE_SLOTS);
    wanted.min(limits.max_qp_wr as u32).min(completions / pair_count).max(1)
}

/// The limit that an adapter states may be out of reach. mlx5's counts blocks, of which a request takes four.
fn deepest<T>(depth: u32, create: impl Fn(u32) -> Result<T>) -> Result<(u32, T)> {
    match create(depth) {
        Err(Error { status: Status::Device, .. }) if depth > 1 => deepest(depth / 2, create),
        result => result.map(|queues| (depth, queues)),
    }
}

#[test]
fn depth_is_halved_until_the_adapter_takes_it() {
    let taken = |wanted, most| {
        let create = |depth| if depth <= most { Ok(()) } else { Err(error!(Device, "Invalid argument")) };
        deepest(wanted, create).ok().map(|it| it.0)
    };
    assert_eq!([taken(256, 8192), taken(32_768, 8192), taken(256, 0)], [Some(256), Some(8192), None]);
}

#[test]
fn depth_is_clamped_by_both_queues() {
    let limits = |max_qp_wr, max_cqe| ibv_device_attr { max_qp_wr, max_cqe, ..<_>::default() };
    assert_eq!(clamp_depth(256, 4, &limits(1000, 9000)), 256);
    assert_eq!(clamp_depth(u32::MAX, 4, &limits(1000, 9000)), 1000);
    assert_eq!(clamp_depth(u32::MAX, 4, &limits(1000, 448)), 100);
}
