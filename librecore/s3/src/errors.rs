//! The object store's errors as ours, without the secrets that a server may echo.

use std::error::Error as _;

use recore_common::{Error, Status};

/// The variables whose values never appear in a message.
const SECRETS: [&str; 5] = [
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_TOKEN",
    "AWS_SSE_CUSTOMER_KEY_BASE64",
    "AWS_ACCESS_KEY_ID",
];

/// Shorter values are no secrets, and hiding them would garble a message.
const SHORTEST_SECRET: usize = 6;

/// `action` is what could not be done, as in "read s3://a/b".
pub fn convert(action: &str, cause: object_store::Error) -> Error {
    use object_store::Error::*;
    let mut text = cause.source().map_or_else(|| cause.to_string(), ToString::to_string);
    if let Some(root) =
        std::iter::successors(cause.source(), |&it| it.source()).last().map(ToString::to_string)
    {
        text += &if text.contains(&root) { String::new() } else { format!(": {root}") };
    }
    let (status, advice) = match cause {
        NotFound { .. } => (Status::NotFound, ""),
        PermissionDenied { .. } | Unauthenticated { .. } => {
            (Status::Denied, "; check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and what they may do")
        }
        Precondition { .. } => (Status::Unavailable, "; it was replaced meanwhile, so try again"),
        _ if text.contains("configured region") => {
            (Status::InvalidArgument, "; set AWS_REGION to the bucket's")
        }
        _ if text.contains("/latest/") => {
            (Status::Denied, "; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        }
        _ if text.contains("status code: 4") => (Status::InvalidArgument, ""),
        _ => (Status::Disconnected, ""),
    };
    Error::new(status, format!("cannot {action}: {}{advice}", without_body(&without_secrets(&text))))
}

/// A reply's body may repeat the request's headers. Only its code and message are kept.
fn without_body(text: &str) -> String {
    let Some((before, after)) = text.split_once("status code: ") else { return text.into() };
    let status = after.split(':').next().unwrap_or_default();
    let field = |name: &str| Some(after.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
    let fields: String =
        ["Code", "Message"].into_iter().filter_map(field).map(|it| format!(": {it:.300}")).collect();
    format!("{before}status code: {status}{fields}")
}

pub fn without_secrets(text: &str) -> String {
    let secrets = SECRETS.iter().filter_map(|name| std::env::var(name).ok());
    secrets
        .filter(|it| it.len() >= SHORTEST_SECRET)
        .fold(text.into(), |text, it| text.replace(&it, "[hidden]"))
}
