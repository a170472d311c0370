//! Who may open a channel: tokens and TLS.

use std::fs;

use recore_common::{Result, Status};
use recore_transfer::Transport;
use serde_json::{Value, json};

use crate::certificates::Certificates;
use crate::pair::{endpoint, never, open, try_endpoint};

#[track_caller]
fn assert_fails<T>(result: Result<T>, status: Status, words: &str) {
    let cause = result.err().expect("it should fail");
    assert_eq!(cause.status, status);
    assert!(cause.to_string().contains(words) && !cause.to_string().contains("secret"), "{cause}");
}

fn with(mut options: Value, pointer: &str, name: &str, value: impl serde::Serialize) -> Value {
    options.pointer_mut(pointer).unwrap()[name] = json!(value);
    options
}

#[test]
fn the_listener_learns_which_token_was_proved() {
    let is_read_only = |listener: &Value, token: Option<&str>| {
        open(listener, &json!({"token": token})).map(|(server, _)| server.is_read_only())
    };
    let (both, only) =
        (json!({"token": "secret w", "read_token": "secret r"}), json!({"read_token": "secret r"}));
    assert_eq!(is_read_only(&json!({}), None), Ok(false));
    assert_eq!(is_read_only(&both, Some("secret w")), Ok(false));
    for listener in [&both, &only] {
        assert_eq!(is_read_only(listener, Some("secret r")), Ok(true));
        assert_fails(is_read_only(listener, Some("secret x")), Status::Denied, "token");
        assert_fails(is_read_only(listener, None), Status::Denied, "token");
    }
}

#[test]
fn options_that_cannot_work_are_refused() {
    let (files, invalid) = (Certificates::new(), Status::InvalidArgument);
    let (server, client) = (files.options("server", ""), files.options("", "ca"));
    assert_fails(try_endpoint(&json!({"token": "secret", "read_token": "secret"})), invalid, "differ");
    assert_fails(try_endpoint(&json!({"read_token": ""})), invalid, "empty");
    assert_fails(try_endpoint(&json!({"tls": {}})), invalid, "tls needs");
    assert_fails(try_endpoint(&with(server.clone(), "", "transport", "shm")), invalid, "tcp or auto");
    assert_fails(try_endpoint(&with(server.clone(), "/tls", "key", ())), invalid, "together");
    assert_fails(try_endpoint(&with(client.clone(), "/tls", "name", "a b")), invalid, "a b");
    assert_fails(open(&client, &client), invalid, "to listen");
    assert_fails(open(&server, &server), invalid, "to connect");
    assert_fails(open(&json!({}), &json!({"read_token": "secret"})), invalid, "as its token");
    let listener = endpoint(&json!({})).listen(":0").unwrap();
    for (options, name) in [(json!({"read_token": "secret"}), "read_token"), (server, "tls")] {
        assert_fails(endpoint(&options).listen(":0"), invalid, name);
        assert_fails(endpoint(&options).connect(&listener.address().to_string()), invalid, name);
    }
}

#[test]
fn beyond_loopback_clients_must_prove_something() {
    let files = Certificates::new();
    let listen = |options| endpoint(&options).listen_for_channels("0.0.0.0:0");
    assert_fails(listen(json!({})), Status::InvalidArgument, "needs a token");
    assert_fails(listen(files.options("server", "")), Status::InvalidArgument, "needs a token");
    assert!(listen(json!({"read_token": "secret"})).is_ok() && listen(files.options("server", "ca")).is_ok());
}

#[test]
fn a_client_checks_the_servers_certificate_and_name() {
    let files = Certificates::new();
    let (server, client) = (files.options("server", ""), files.options("", "ca"));
    assert_eq!(open(&server, &client).unwrap().1.transport(), Transport::Tcp);
    assert!(open(&server, &with(client.clone(), "/tls", "name", "recore.test")).is_ok());
    assert_fails(
        open(&server, &with(client.clone(), "/tls", "name", "else.test")),
        Status::Denied,
        "else.test",
    );
    assert_fails(open(&server, &files.options("", "other")), Status::Denied, "certificate");
    assert_fails(open(&with(server, "", "token", "secret"), &client), Status::Denied, "token");
}

#[test]
fn with_a_ca_the_server_checks_its_clients_certificates() {
    let files = Certificates::new();
    let open_as = |client| open(&files.options("server", "ca"), &files.options(client, "ca"));
    assert!(open_as("client").is_ok());
    // The alert races with the client's first step, and with the reset that follows it.
    for _ in 0..10 {
        assert_fails(open_as(""), Status::Denied, "only clients with a certificate");
        assert_fails(open_as("stranger"), Status::Denied, "refused this side's certificate");
    }
}

#[test]
fn tls_on_only_one_side_is_named() {
    let files = Certificates::new();
    assert_fails(open(&files.options("server", ""), &json!({})), Status::Unavailable, "takes only TLS");
    assert_fails(open(&json!({}), &files.options("", "ca")), Status::Unavailable, "has no TLS");
}

#[test]
fn pem_files_may_come_from_windows_and_bad_ones_are_named() {
    let files = Certificates::new();
    for path in ["server.pem", "server.key", "ca.pem"].map(|file| files.path(file)) {
        fs::write(&path, format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n")))
            .unwrap();
    }
    assert!(open(&files.options("server", ""), &files.options("", "ca")).is_ok());
    fs::write(files.path("cut.key"), "-----BEGIN PRIVATE KEY-----\nsecret").unwrap();
    let cases = [("ca", "missing.pem"), ("certificate", "ca.key"), ("key", "cut.key"), ("key", "client.key")];
    for (name, file) in cases {
        let options = with(files.options("server", "ca"), "/tls", name, files.path(file));
        assert_fails(try_endpoint(&options), Status::InvalidArgument, file);
    }
}

#[test]
fn a_server_and_an_endpoints_listener_are_told_apart() {
    let endpoint = endpoint(&json!({}));
    let (server, listener) = (endpoint.listen_for_channels(":0").unwrap(), endpoint.listen(":0").unwrap());
    let connection = endpoint.connect(&server.address().to_string());
    assert_fails(connection, Status::Unavailable, "is a recore server, not an endpoint's listener");
    let channel = endpoint.open_channel(&listener.address().to_string(), never());
    assert_fails(channel, Status::Unavailable, "is an endpoint's listener, not a recore server");
}
