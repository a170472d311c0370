//! A connection to another of the cluster's servers.

use std::time::{Duration, Instant};

use recore_common::{Error, Result, Status, error};
use recore_replication::Node;
use recore_transfer::{Channel, Closer, Endpoint};
use serde::de::DeserializeOwned;

use crate::wire::{self, ControlRequest, Header, Kind, MAX_JSON_BYTES, PeerRequest, malformed};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a server may be silent, and how often it says that it is still working.
pub const SILENCE: Duration = Duration::from_secs(2);
pub const HEARTBEAT: Duration = Duration::from_millis(250);

pub struct Peer {
    channel: Channel,
    silence: Duration,
}

impl Peer {
    pub fn open(endpoint: &Endpoint, node: &Node) -> Result<Self> {
        let deadline = Instant::now() + CONNECT_TIMEOUT;
        let mut peer =
            Self { channel: endpoint.open_channel(&node.address, deadline)?, silence: CONNECT_TIMEOUT };
        wire::send(
            &mut peer.channel,
            Kind::Control,
            &wire::to_json(&ControlRequest::Peer { to: node.id }),
            || deadline,
        )?;
        peer.receive().map(|_| Self { silence: SILENCE, ..peer })
    }

    /// For requests that read a disk, and so get no heartbeats.
    pub fn patient(self) -> Self {
        Self { silence: 15 * SILENCE, ..self }
    }

    pub fn closer(&self) -> Closer {
        self.channel.closer()
    }

    pub fn into_channel(self) -> Channel {
        self.channel
    }

    pub fn send(&mut self, request: &PeerRequest) -> Result<()> {
        wire::send(&mut self.channel, Kind::Control, &wire::to_json(request), || {
            Instant::now() + self.silence
        })
    }

    /// The next reply.
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let (mut body, address) = (Vec::new(), self.channel.peer().to_owned());
        loop {
            let frame =
                self.channel.receive(Instant::now() + self.silence).map_err(|cause| match cause.status {
                    Status::Pending => error!(Deadline, "{address} does not answer"),
                    _ => cause,
                })?;
            let kind = Header::parse(frame)?.0;
            body.extend_from_slice(&frame[Header::BYTES..]);
            match kind {
                Kind::Continuation | Kind::Heartbeat if body.len() < 16 * MAX_JSON_BYTES => {}
                Kind::Reply => return Ok(body),
                Kind::ErrorReply => return Err(wire::from_json::<Error>(&body)?.within(&address)),
                _ => return Err(malformed("kind")),
            }
        }
    }

    pub fn call_for_bytes(&mut self, request: &PeerRequest) -> Result<Vec<u8>> {
        self.send(request).and_then(|()| self.receive())
    }

    pub fn call<T: DeserializeOwned>(&mut self, request: &PeerRequest) -> Result<T> {
        wire::from_json(&self.call_for_bytes(request)?)
    }
}
