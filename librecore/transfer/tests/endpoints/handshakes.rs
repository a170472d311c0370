//! Tokens, addresses and the choice of a transport.

use std::time::Duration;

use recore_common::{Error, Result, Status};
use recore_transfer::Connection;
use serde_json::{Value, json};

use crate::pair::{LONG, endpoint};

fn connect(listener: Value, client: Value) -> Result<Connection> {
    let listener = endpoint(listener).listen(":0").unwrap();
    assert!(listener.address().ip().is_loopback());
    let connection = endpoint(client).connect(&listener.address().to_string());
    assert_eq!(
        listener.accept(if connection.is_ok() { LONG } else { Duration::from_millis(20) }).is_ok(),
        connection.is_ok()
    );
    connection
}

#[test]
fn auto_takes_the_best_that_both_allow_and_a_choice_never_falls_back() {
    let chosen = |listener, client| {
        let connection = connect(json!({"transport": listener}), json!({"transport": client}));
        connection.map(|it| it.info()["transport"].clone())
    };
    assert_eq!(chosen("auto", "auto").unwrap(), "shm");
    assert_eq!(chosen("tcp", "auto").unwrap(), "tcp");
    assert_eq!(chosen("auto", "tcp").unwrap(), "tcp");
    assert!(
        matches!(chosen("tcp", "shm"), Err(Error { status: Status::Unavailable, message: cause }) if cause.contains("takes only shm"))
    );
}

#[test]
fn both_sides_must_have_the_same_token() {
    let with = |listener: Option<&str>, client: Option<&str>| {
        connect(json!({"token": listener}), json!({"token": client}))
    };
    assert!(with(Some("a"), Some("a")).is_ok());
    for (listener, client) in [(Some("a"), Some("b")), (Some("a"), None), (None, Some("a"))] {
        assert!(matches!(with(listener, client), Err(Error { status: Status::Denied, .. })));
    }
}

#[test]
fn only_loopback_goes_without_a_token() {
    let refusal = endpoint(json!({})).listen("0.0.0.0:0").map(drop);
    assert!(
        matches!(refusal, Err(Error { status: Status::InvalidArgument, message: cause }) if cause.contains("needs a token"))
    );
}

#[test]
fn a_closed_listener_is_gone_but_its_connections_stay() {
    let (server, client) = (endpoint(json!({})), endpoint(json!({})));
    let listener = server.listen(":0").unwrap();
    let address = listener.address().to_string();
    assert!(matches!(server.listen(&address), Err(Error { status: Status::Unavailable, .. })));
    let (near, far) = (client.connect(&address).unwrap(), listener.accept(LONG).unwrap());
    listener.close();
    assert!(matches!(listener.accept(LONG), Err(Error { status: Status::Closed, .. })));
    near.send(b"still here", LONG).unwrap();
    assert_eq!(far.receive(LONG).unwrap(), b"still here");
    far.close().unwrap();
    assert!(matches!(far.receive(LONG), Err(Error { status: Status::Closed, .. })));
}
