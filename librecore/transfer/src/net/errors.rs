//! What a failure of the peer is reported as.

use std::io::{self, ErrorKind};

use recore_common::{Error, error};

pub fn io_failure(peer: &str, cause: &io::Error) -> Error {
    match cause.kind() {
        ErrorKind::TimedOut | ErrorKind::WouldBlock => timed_out(peer),
        ErrorKind::UnexpectedEof => disconnected(peer),
        _ => error!(Disconnected, "no connection to {peer}: {cause}"),
    }
}

pub fn timed_out(peer: &str) -> Error {
    error!(Deadline, "{peer} did not answer in time")
}

pub fn disconnected(peer: &str) -> Error {
    error!(Disconnected, "{peer} has closed the connection, or died")
}

pub fn protocol_error(peer: &str, rule: &str) -> Error {
    error!(Disconnected, "{peer} broke the protocol: {rule}")
}
