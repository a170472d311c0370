//! An `s3://` URL, with the client and the threads that reach it.

use std::env;
use std::pin::pin;
use std::sync::Arc;

use futures_util::TryStreamExt;
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{ClientConfigKey, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode};
use recore_common::{Error, Result, Status, bail, error, interrupt, require};
use recore_engine::CLUSTER_SCHEME;
use tokio::runtime::{Builder, Runtime};

use crate::errors::{convert, without_secrets};

/// The size of the parts that are sent and fetched, and how many are under way at a time.
pub const PART_BYTES: usize = 8 << 20;
pub const PARTS_IN_FLIGHT: usize = 8;

/// Of one request, unless AWS_TIMEOUT is set. The parts under way share the link.
const TIMEOUT: &str = "120s";

const CUT_RETRIES: usize = 5;

/// The object that makes its prefix a copy of a store.
pub const HEAD_KEY: &str = "recore.json";

/// An object, or a prefix of objects.
#[derive(Clone)]
pub struct Location {
    pub(crate) store: AmazonS3,
    pub(crate) runtime: Arc<Runtime>,
    bucket: String,
    pub(crate) path: Path,
    /// Whether its URL ended in a slash, and so names no object.
    is_prefix: bool,
}

impl Location {
    /// It takes its credentials, region and endpoint from the environment.
    pub fn parse(url: &str) -> Result<Self> {
        // No message here repeats the URL, which may hold a secret.
        require!(
            !url.starts_with(CLUSTER_SCHEME),
            "that is a cluster's URL, and this takes a directory; use connect"
        );
        let Some(rest) = url.strip_prefix("s3://") else {
            bail!(
                InvalidArgument,
                "only s3:// URLs are known; for another service, also set AWS_ENDPOINT_URL"
            )
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        require!(
            !bucket.is_empty() && bucket.bytes().all(|it| it.is_ascii_alphanumeric() || b"-._".contains(&it)),
            "an S3 URL is s3://BUCKET/KEY; credentials go in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        let path = Path::parse(key)
            .map_err(|cause| error!(InvalidArgument, "bad key in bucket {bucket}: {cause}"))?;
        let threads = recore_common::cores().min(PARTS_IN_FLIGHT);
        let runtime =
            Builder::new_multi_thread().worker_threads(threads).thread_name("recore-s3").enable_all().build();
        let runtime = runtime.map_err(|cause| error!(OutOfMemory, "the system refused a thread: {cause}"))?;
        let is_prefix = key.is_empty() || key.ends_with('/');
        Ok(Self { store: client(bucket)?, runtime: runtime.into(), bucket: bucket.into(), path, is_prefix })
    }

    pub fn url(&self) -> String {
        format!("s3://{}/{}", self.bucket, self.path)
    }

    /// `key` is relative, and may have slashes.
    pub(crate) fn join(&self, key: &str) -> Result<Self> {
        let path = Path::parse(format!("{}/{key}", self.path));
        Ok(self.object(path.map_err(|cause| error!(Damaged, "{}: {cause}", self.url()))?))
    }

    fn object(&self, path: Path) -> Self {
        Self { path, is_prefix: false, ..self.clone() }
    }

    /// A file there would hide a copy of a store. Credentials that may not look can still write.
    pub fn check_fits_a_file(&self) -> Result<()> {
        let url = self.url();
        require!(!self.path.as_ref().is_empty(), "{url} is a bucket; give the object a key");
        require!(!self.is_prefix, "{url}/ is a prefix; add the file's name to it");
        if let Ok(Some(_)) = self.join(HEAD_KEY)?.find() {
            bail!(AlreadyExists, "{url} holds a copy of a store; give the file another key");
        }
        Ok(())
    }

    /// Likewise, a copy there would be hidden by a file.
    pub(crate) fn check_fits_a_copy(&self) -> Result<()> {
        if let Ok(Some(_)) = self.object(self.path.clone()).find() {
            bail!(AlreadyExists, "{} is a file; copy to another prefix", self.url());
        }
        Ok(())
    }

    /// Runs `work` until it ends, or the program interrupts the wait.
    pub(crate) fn wait<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            interrupt::check()?;
            if let Ok(done) =
                self.runtime.block_on(async { tokio::time::timeout(interrupt::INTERVAL, &mut work).await })
            {
                return Ok(done);
            }
        }
    }

    /// `verb` is what could not be done to it.
    pub(crate) fn failed(&self, verb: &str, cause: object_store::Error) -> Error {
        convert(&format!("{verb} {}", self.url()), cause)
    }

    pub(crate) fn find(&self) -> Result<Option<ObjectMeta>> {
        if self.is_prefix || self.path.as_ref().is_empty() {
            return Ok(None);
        }
        match self.wait(self.store.head(&self.path))? {
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            found => found.map(Some).map_err(|cause| self.failed("read", cause)),
        }
    }

    /// Writes a small object, on a condition. The client does not repeat that after a cut, so this does. The
    /// condition may then fail because the first attempt has arrived.
    pub(crate) fn put_if(&self, bytes: &[u8], mode: PutMode) -> Result<object_store::Result<()>> {
        let put = || self.wait(self.store.put_opts(&self.path, bytes.to_vec().into(), mode.clone().into()));
        for _ in 0..CUT_RETRIES {
            match put()? {
                Err(cause @ object_store::Error::Generic { .. })
                    if !cause.to_string().contains("max_retries") => {}
                put => return Ok(put.map(drop)),
            }
        }
        Ok(put()?.map(drop))
    }

    /// `None` if no object has exactly this key.
    pub fn size(&self) -> Result<Option<u64>> {
        match self.find() {
            // Only credentials that may list the bucket are told that a key is missing.
            Err(Error { status: Status::Denied, .. })
                if matches!(self.join(HEAD_KEY)?.find(), Ok(Some(_))) =>
            {
                Ok(None)
            }
            found => Ok(found?.map(|object| object.size)),
        }
    }

    /// The objects below it, by key, each with its key relative to this one, and its size.
    pub fn list(&self) -> Result<Vec<(Self, String, u64)>> {
        let listed = self.wait(self.store.list(Some(&self.path)).try_collect::<Vec<_>>())?;
        let mut objects = listed.map_err(|cause| self.failed("list", cause))?;
        objects.sort_by(|one, other| one.location.cmp(&other.location));
        let entry = |ObjectMeta { location: path, size, .. }| {
            let key = path.as_ref().strip_prefix(self.path.as_ref())?.trim_start_matches('/').to_owned();
            Some((self.object(path), key, size))
        };
        Ok(objects.into_iter().filter_map(entry).collect())
    }
}

fn client(bucket: &str) -> Result<AmazonS3> {
    use AmazonS3ConfigKey::*;
    #[allow(deprecated, reason = "ring builds with a C compiler alone")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    // Otherwise the machine's own role would silently stand in for the profile's.
    require!(
        env::var_os("AWS_PROFILE").is_none() || builder.get_config_value(&AccessKeyId).is_some(),
        "AWS_PROFILE is set, but profiles are not read; run `eval $(aws configure export-credentials --format env)`"
    );
    if let Some(endpoint) = [S3Endpoint, Endpoint].iter().find_map(|key| builder.get_config_value(key)) {
        let url = reqwest::Url::parse(&endpoint).ok().filter(|it| matches!(it.scheme(), "http" | "https"));
        require!(
            url.is_some() && !endpoint.contains(['@', ' ', '?', '#']),
            "AWS_ENDPOINT_URL must be http://HOST:PORT or https://HOST, with no credentials in it"
        );
        if endpoint.starts_with("http://") && env::var_os("AWS_ALLOW_HTTP").is_none() {
            builder = builder.with_allow_http(true);
        }
    }
    // These go into headers and host names, where the client would panic at a line's end or a space.
    for (key, name) in
        [(AccessKeyId, "AWS_ACCESS_KEY_ID"), (Token, "AWS_SESSION_TOKEN"), (Region, "AWS_REGION")]
    {
        let value = builder.get_config_value(&key).unwrap_or_default();
        require!(
            value.bytes().all(|it| it.is_ascii_graphic()),
            "{name} has a space, a line's end or other than ASCII"
        );
    }
    if env::var_os("AWS_TIMEOUT").is_none() {
        builder = builder.with_config(Client(ClientConfigKey::Timeout), TIMEOUT);
    }
    builder.build().map_err(|cause| {
        error!(InvalidArgument, "bad AWS variables: {}", without_secrets(&cause.to_string()))
    })
}
