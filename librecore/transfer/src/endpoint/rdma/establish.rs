//! The handshake: choose a rail, make queue pairs, connect them, and try them.
//!
//! Each step's result goes through `agree`, so the two sides fail together and can try another transport.

use std::sync::Arc;

use recore_common::{Error, Result, bail, error};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::lanes::{CHUNK, Lanes};
use super::link::Queues;
use super::messages::{Messages, RECEIVE_SLOTS, SEND_SLOTS};
use super::port::Port;
use super::probe::{Probe, Target};
use super::rails::{self, Rail};
use super::verbs::abi::{IBV_MTU_256, IBV_MTU_4096, ibv_device_attr};
use super::verbs::{CompletionQueue, Path, QueuePair};
use super::{Events, Fabric, Link, Settings};
use crate::endpoint::random;
use crate::endpoint::talk::Talk;

#[derive(Serialize, Deserialize)]
struct Offer {
    rails: Vec<Rail>,
    queue_pairs: u32,
    turn: usize,
}

/// What a side tells the other of its queue pairs.
#[derive(Clone, Serialize, Deserialize)]
struct Card {
    numbers: Vec<u32>,
    first_packet: u32,
    reads: u8,
    probe: Target,
}

struct Side {
    queues: Queues,
    completions: Arc<CompletionQueue>,
    probe: Probe,
    depth: u32,
    card: Card,
}

impl Fabric {
    /// Both sides run this at once. It succeeds only once data has crossed in both directions.
    pub fn establish(&self, talk: &mut Talk, events: Arc<dyn Events>) -> Result<Link> {
        let (settings, turn) = (&self.settings, self.next_turn());
        let offer = |ports: &Vec<Port>| {
            let rails = ports.iter().map(|port| port.rail.clone()).collect();
            Offer { rails, queue_pairs: settings.queue_pairs, turn }
        };
        let (ports, theirs) = exchange(talk, Port::find(&self.devices, settings), offer)?;
        let (near, far) = choose(&offer(&ports), &theirs, talk.is_client())?;
        let (port, peer) = (&ports[near], &theirs.rails[far]);
        let lanes = theirs.queue_pairs.clamp(1, settings.queue_pairs);
        let mtu = port.rail.mtu.min(peer.mtu).clamp(IBV_MTU_256, IBV_MTU_4096);

        let side = Side::new(port, peer, lanes, settings);
        let (side, card) = exchange(talk, side, |side| side.card.clone())?;
        let path = Path {
            address: port.address_of(peer, settings),
            mtu,
            ack_timeout: settings.ack_timeout,
            retries: settings.retries,
            reads: card.reads.min(side.card.reads).max(1),
            first_sent: side.card.first_packet,
            first_received: card.first_packet,
        };
        let on_path = |cause| {
            let ends =
                [&port.rail, peer].map(|rail| format!("{} ({})", rail.device, rail.gid.to_canonical()));
            error!(Unavailable, "{} does not reach {}: {cause}", ends[0], ends[1])
        };
        let pairs: Vec<_> = side.queues.pairs().collect();
        talk.agree::<_, ()>(connect(&pairs, &card.numbers, &path).map_err(on_path))?;

        let deadline = talk.deadline();
        let tried =
            side.probe.read(card.probe, &pairs, &side.completions, || talk.pause(deadline)).map_err(on_path);
        let info = json!({
            "device": port.rail.device,
            "port": port.rail.port,
            "gid_index": port.gid_index,
            "gid": port.rail.gid,
            "network": port.rail.network,
            "peer_device": peer.device,
            "peer_gid": peer.gid,
            "mtu": 128 << mtu,
            "queue_pairs": lanes,
            "depth": side.depth,
            "completion": settings.completion,
        });
        let link =
            tried.and_then(|()| Link::new(side.queues, side.completions, settings.completion, events, info));
        exchange(talk, link, |_| ()).map(|(link, ())| link)
    }
}

/// Tells the peer something of this side's result, and returns that result with what the peer told.
fn exchange<T, U>(talk: &mut Talk, mine: Result<T>, tell: impl FnOnce(&T) -> U) -> Result<(T, U)>
where
    U: Serialize + serde::de::DeserializeOwned,
{
    let theirs = talk.agree(mine.as_ref().map(tell).map_err(Error::clone))?;
    Ok((mine?, theirs))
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

fn connect(pairs: &[&QueuePair], peers: &[u32], path: &Path) -> Result<()> {
    if pairs.len() != peers.len() {
        bail!(Disconnected, "the peer made {} queue pairs, not {}", peers.len(), pairs.len());
    }
    pairs.iter().zip(peers).try_for_each(|(pair, &peer)| pair.connect(path, peer))
}

impl Side {
    fn new(port: &Port, peer: &Rail, lanes: u32, settings: &Settings) -> Result<Self> {
        let (device, limits) = (&port.device, &port.device.limits);
        let depth = clamp_depth(settings.depth, lanes, limits);
        let completions = CompletionQueue::new(device, lanes * depth + SEND_SLOTS + RECEIVE_SLOTS)?;
        let pair = |sends, receives| QueuePair::new(&completions, port.rail.port, sends, receives);
        let pairs = (0..lanes).map(|_| pair(depth, 1)).collect::<Result<_>>()?;
        let chunk = port.rail.largest_request.min(peer.largest_request).clamp(4096, CHUNK);
        let messages = Messages::new(device, pair(SEND_SLOTS, RECEIVE_SLOTS)?)?;
        let queues = Queues { lanes: Lanes::new(pairs, depth, chunk), messages };

        let probe = Probe::new(device, queues.pairs().count(), random() as u32)?;
        let card = Card {
            numbers: queues.pairs().map(QueuePair::number).collect(),
            // 24 bits, which a stray packet of an earlier connection is unlikely to match.
            first_packet: random() as u32 >> 8,
            reads: limits.max_qp_rd_atom.min(limits.max_qp_init_rd_atom).try_into().unwrap_or(u8::MAX),
            probe: probe.target,
        };
        Ok(Self { queues, completions, probe, depth, card })
    }
}

/// On a failure every request completes, signalled or not, so the completion queue needs room for all.
fn clamp_depth(wanted: u32, lanes: u32, limits: &ibv_device_attr) -> u32 {
    let completions = (limits.max_cqe as u32).saturating_sub(SEND_SLOTS + RECEIVE_SLOTS);
    wanted.min(limits.max_qp_wr as u32).min(completions / lanes).max(1)
}

#[test]
fn depth_is_clamped_by_both_queues() {
    let limits = |max_qp_wr, max_cqe| ibv_device_attr { max_qp_wr, max_cqe, ..<_>::default() };
    assert_eq!(clamp_depth(256, 4, &limits(1000, 9000)), 256);
    assert_eq!(clamp_depth(u32::MAX, 4, &limits(1000, 9000)), 1000);
    assert_eq!(clamp_depth(u32::MAX, 4, &limits(1000, 448)), 100);
}
