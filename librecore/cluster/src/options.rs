//! One JSON object holds the options of a server or client, of its endpoint, and of its store.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use recore_common::{Result, error, require};
use recore_engine::JsonObject;
use recore_transfer::Endpoint;
use serde::de::DeserializeOwned;
use serde_json::Value;

const DEFAULT_TIMEOUT: f64 = 30.0;

/// Removes and parses one. Null is the same as absent.
pub fn take<T: DeserializeOwned>(options: &mut JsonObject, name: &str) -> Result<Option<T>> {
    serde_json::from_value(options.remove(name).unwrap_or_default())
        .map_err(|cause| error!(InvalidArgument, "bad {name}: {cause}"))
}

/// Parses all that are left.
pub fn rest<T: DeserializeOwned>(mut options: JsonObject) -> Result<T> {
    options.retain(|_, value| !value.is_null());
    serde_json::from_value(options.into()).map_err(|cause| error!(InvalidArgument, "bad options: {cause}"))
}

/// Removes the endpoint's options. `tokens` are those that it may have, each with its environment variable.
pub fn endpoint(options: &mut JsonObject, tokens: &[(&str, &str)]) -> Result<(Arc<Endpoint>, Duration)> {
    let shared = ["transport", "insecure", "timeout", "rdma", "tls"];
    let mut own: JsonObject = shared.iter().filter_map(|name| options.remove_entry(*name)).collect();
    for &(name, variable) in tokens {
        let given = options.remove(name).filter(|token| !token.is_null());
        require!(given.as_ref().is_none_or(Value::is_string), "{name} must be text");
        let inherited = env::var_os(variable).filter(|token| !token.is_empty());
        let inherited = inherited.map(|token| token.to_string_lossy().into());
        // A token read from a file often ends with a newline.
        let trim = |token: Value| token.as_str().map(str::trim).into();
        own.extend(given.or(inherited).map(trim).map(|token| (name.into(), token)));
    }
    let timeout = own.get("timeout").and_then(Value::as_f64).unwrap_or(DEFAULT_TIMEOUT);
    Ok((Endpoint::new(rest(own)?)?, Duration::from_secs_f64(timeout)))
}
