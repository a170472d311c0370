//! The first steps of a handshake: the protocol's version, the token, and the transports in common.

use recore_common::{Result, bail};
use serde::{Deserialize, Serialize};

use super::auth::Auth;
use super::handshake::Handshake;
use super::transport::Transport;

const VERSION: u32 = 1;

/// Later releases may add fields, versions and transports.
#[derive(Serialize, Deserialize)]
struct Hello {
    versions: Vec<u32>,
    nonce: String,
    transports: Vec<String>,
    #[serde(default)]
    channel: bool,
}

/// Gives the transports that both sides take, at least one, and whether the client may only read.
pub fn greet(
    handshake: &mut Handshake,
    auth: &Auth,
    mut candidates: Vec<Transport>,
) -> Result<(Vec<Transport>, bool)> {
    let nonce = format!("{:032x}", super::unguessable());
    let transports = candidates.iter().map(|it| it.name().into()).collect();
    let mine = Hello { versions: vec![VERSION], nonce, transports, channel: handshake.is_for_channel };
    let theirs: Hello = handshake.exchange(Ok(&mine))?;
    if !theirs.versions.contains(&VERSION) {
        bail!(Unavailable, "{} has only protocol versions {:?}", handshake.peer(), theirs.versions);
    }
    if theirs.channel != mine.channel {
        let kind = |channel| if channel { "a recore server" } else { "an endpoint's listener" };
        let (found, wanted) = (kind(theirs.channel), kind(mine.channel));
        bail!(Unavailable, "{} is {found}, not {wanted}", handshake.peer());
    }
    let nonces =
        if handshake.is_client() { [&mine.nonce, &theirs.nonce] } else { [&theirs.nonce, &mine.nonce] };
    let is_read_only = auth.prove_token(handshake, nonces)?;

    candidates.retain(|it| theirs.transports.iter().any(|name| name == it.name()));
    if candidates.is_empty() {
        let [mine, theirs] = [mine, theirs].map(|hello| hello.transports.join(" or "));
        bail!(Unavailable, "this side takes only {mine}, and {} only {theirs}", handshake.peer());
    }
    Ok((candidates, is_read_only))
}
