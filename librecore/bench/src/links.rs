//! Transports between hosts. Each runs a listener, which takes either side of a job when it is asked to.
//!
//! A request and its reply are one frame of JSON each, on a TCP channel under `RECORE_TOKEN`.

use std::collections::BTreeSet;
use std::env;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use recore_common::{Result, Status, error, require, spawn};
use recore_transfer::{Channel, Transport};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::case::Case;
use crate::machine::transports::{self, COLUMNS, Job, Offer, PATIENCE, Responder};
use crate::plan::Plan;
use crate::system;

/// As `--seconds` allows.
const LONGEST_ROUND: Duration = Duration::from_secs(3600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    /// The reply is an `Offer`, which holds until the channel ends.
    Respond(Job),
    /// The reply is the figures.
    Initiate { job: Job, peer: String, time: Duration },
}

fn token() -> Option<String> {
    env::var("RECORE_TOKEN").ok().map(|token| token.trim().into()).filter(|token: &String| !token.is_empty())
}

fn send(channel: &mut Channel, message: &impl Serialize) -> Result<()> {
    channel.send_from(&serde_json::to_vec(message).expect("it has no maps"), Instant::now() + PATIENCE)
}

fn receive<T: DeserializeOwned>(channel: &mut Channel, time: Duration) -> Result<T> {
    serde_json::from_slice(channel.receive(Instant::now() + time)?)
        .map_err(|_| error!(InvalidArgument, "it is not `recore bench --listen` of this release"))
}

/// Gives the channel too. No listener is absent hardware, so failing to reach one is never `Unavailable`.
fn ask<T: DeserializeOwned>(address: &str, request: &Request, time: Duration) -> Result<(T, Channel)> {
    let exchange = || -> Result<(Result<T>, Channel)> {
        let endpoint = transports::endpoint(Transport::Tcp, token().as_deref())?;
        let mut channel = endpoint.open_channel(address, Instant::now() + CONNECT_TIMEOUT)?;
        send(&mut channel, request)?;
        Ok((receive(&mut channel, time)?, channel))
    };
    let (reply, channel) =
        exchange().map_err(|cause| error!(Disconnected, "the listener at {address}: {cause}"))?;
    Ok((reply?, channel))
}

fn initiate(plan: &Plan, job: Job, peer: &str) -> Result<Vec<f64>> {
    // This comes first, so that the peer sets nothing up for a transport that is missing here.
    let endpoint = job.endpoint(token().as_deref())?;
    let (offer, _held): (Offer, _) = ask(peer, &Request::Respond(job), PATIENCE)?;
    let host = peer.rsplit_once(':').map_or(peer, |(host, _)| host);
    transports::initiate(plan, job, &endpoint, host, &offer)
}

/// One direction between two hosts.
pub struct Link {
    /// This host, if there is none.
    from: Option<String>,
    to: String,
}

/// Between every two of the plan's listeners, both ways, or else from this host to its only one.
pub fn all(plan: &Plan) -> Result<Vec<Link>> {
    let all = &plan.links;
    require!(BTreeSet::from_iter(all).len() == all.len(), "--links names a listener twice");
    if let [only] = &all[..] {
        return Ok(vec![Link { from: None, to: only.clone() }]);
    }
    let pairs =
        all.iter().flat_map(|from| all.iter().filter(move |to| *to != from).map(move |to| (from, to)));
    Ok(pairs.map(|(from, to)| Link { from: Some(from.clone()), to: to.clone() }).collect())
}

impl Link {
    pub fn name(&self) -> String {
        format!("{} -> {}", self.from.clone().unwrap_or_else(system::hostname), self.to)
    }

    pub fn cases<'a>(&'a self, plan: &'a Plan) -> Vec<Case<'a>> {
        let case = |job: Job| Case::new(job.name(), COLUMNS, move |_| self.measure(plan, job));
        Job::all(plan, &[Transport::Tcp, Transport::Rdma]).into_iter().map(case).collect()
    }

    fn measure(&self, plan: &Plan, job: Job) -> Result<Vec<f64>> {
        let Some(from) = &self.from else { return initiate(plan, job, &self.to) };
        let request = Request::Initiate { job, peer: self.to.clone(), time: plan.round_time() };
        let (figures, _): (Vec<f64>, _) = ask(from, &request, plan.round_time() + 4 * PATIENCE)?;
        require!(figures.len() == COLUMNS.len(), "the listener at {from} is of another release");
        Ok(figures)
    }
}

/// What `recore bench --listen` runs.
pub struct Listener(recore_transfer::Listener<Channel>);

impl Listener {
    pub fn start(address: &str) -> Result<Self> {
        let token = token();
        let listener = transports::endpoint(Transport::Tcp, token.as_deref())?.listen_for_channels(address);
        listener.map(Self).map_err(|cause| {
            match cause.message.split_once(", so the endpoint needs a token") {
                Some((reason, _)) => {
                    error!(InvalidArgument, "{reason}, so set RECORE_TOKEN, alike on every host")
                }
                None => cause,
            }
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.0.address()
    }

    /// It returns only if it fails.
    pub fn run(&self) -> Result<()> {
        loop {
            let host = self.address().ip();
            match self.0.accept(PATIENCE) {
                Ok(channel) => drop(spawn("recore-bench", move || answer(channel, host))?),
                Err(cause) if cause.status == Status::Pending => {}
                Err(cause) => return Err(cause),
            }
        }
    }
}

fn answer(mut channel: Channel, host: IpAddr) -> Result<()> {
    match receive(&mut channel, PATIENCE)? {
        Request::Initiate { job, peer, time } => {
            let plan = Plan { seconds: time.min(LONGEST_ROUND), rounds: 1, ..Plan::default() };
            send(&mut channel, &initiate(&plan, job, &peer))
        }
        Request::Respond(job) => {
            let responder = Responder::new(job, token().as_deref(), host);
            send(&mut channel, &responder.as_ref().map(Responder::offer))?;
            let responder = responder?;
            let _connection = responder.serve()?;
            channel.receive(Instant::now() + LONGEST_ROUND + PATIENCE).map(drop)
        }
    }
}
