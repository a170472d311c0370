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
/// Either name, with "file" added, gives a file that holds the token.
pub fn endpoint(options: &mut JsonObject, tokens: &[(&str, &str)]) -> Result<(Arc<Endpoint>, Duration)> {
    let shared = ["transport", "insecure", "timeout", "rdma", "tls", "overlap"];
    let mut own: JsonObject = shared.iter().filter_map(|name| options.remove_entry(*name)).collect();
    for &(name, variable) in tokens {
        let (file, file_variable) = (format!("{name}_file"), format!("{variable}_FILE"));
        let mut given = [name, &file].map(|name| options.remove(name).filter(|it| !it.is_null()));
        require!(given.iter().flatten().all(Value::is_string), "{name} and {file} must be text");
        if given == [None, None] {
            let inherited = |variable| env::var_os(variable).filter(|it| !it.is_empty());
            given = [variable, &file_variable].map(|it| Some(inherited(it)?.to_string_lossy().into()));
            require!(given.contains(&None), "set {variable} or {file_variable}, not both");
        }
        let [token, path] = given;
        // A token read from a file often ends with a newline.
        own.extend(token.map(|token| (name.into(), token.as_str().map(str::trim).into())));
        own.extend(path.map(|path| (file, path)));
    }
    let timeout = own.get("timeout").and_then(Value::as_f64).unwrap_or(DEFAULT_TIMEOUT);
    Ok((Endpoint::new(rest(own)?)?, Duration::from_secs_f64(timeout)))
}
