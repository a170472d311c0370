//! Calls on etcd, at whichever of its members answers.

use std::sync::Mutex;
use std::time::Duration;

use prost::Message;
use recore_common::{Result, Status, error};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::connection::Connection;
use crate::credentials::Credentials;
use crate::messages::*;

/// For one member's answer. A new connection has longer, since etcd is slow to check a password.
const CALL_TIMEOUT: Duration = Duration::from_millis(700);
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

/// Its calls run one at a time. Each tries every member once, and so a write that fails may have been made.
pub struct Etcd {
    addresses: Vec<String>,
    credentials: Credentials,
    /// `None` once it is being dropped.
    runtime: Option<Runtime>,
    /// The member to try first, and any connection to it.
    current: Mutex<(usize, Option<Connection>)>,
}

pub struct Entry {
    pub key: String,
    pub value: Vec<u8>,
    /// Of its last change.
    pub revision: i64,
    pub lease: i64,
}

impl Etcd {
    /// It connects at the first call. There is at least one address.
    pub fn new(addresses: Vec<String>, credentials: Credentials) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build();
        let runtime =
            runtime.map_err(|cause| error!(OutOfMemory, "cannot make a client of etcd: {cause}"))?;
        Ok(Self { addresses, credentials, runtime: Some(runtime), current: Mutex::default() })
    }

    fn call<R: Message + Default + 'static>(
        &self,
        method: &str,
        request: impl Message + Clone + 'static,
    ) -> Result<R> {
        let (at, connection) = &mut *self.current.lock().unwrap();
        let (late, mut failures) = (|_| error!(Disconnected, "no answer"), Vec::new());
        loop {
            let (address, is_new) = (&self.addresses[*at], connection.is_none());
            let attempt = async {
                if is_new {
                    let opened = timeout(CONNECT_TIMEOUT, Connection::open(address, &self.credentials)).await;
                    *connection = Some(opened.map_err(late)??);
                }
                let call = connection.as_mut().expect("it is open").call(method, request.clone());
                timeout(CALL_TIMEOUT, call).await.map_err(late)?
            };
            let cause = match self.runtime.as_ref().expect("it has one").block_on(attempt) {
                Err(cause) if cause.status == Status::Disconnected => cause,
                result => return result.map_err(|cause| cause.within(&format!("etcd at {address}"))),
            };
            // An old connection may just have gone stale, so its member is tried again, last.
            failures.extend(is_new.then(|| format!("etcd at {address}: {cause}")));
            (*at, *connection) = ((*at + 1) % self.addresses.len(), None);
            if failures.len() == self.addresses.len() {
                return Err(error!(Disconnected, "{}", failures.join("; ")));
            }
        }
    }

    fn range(&self, key: &str, range_end: Vec<u8>) -> Result<Vec<Entry>> {
        let reply: RangeResponse = self.call("KV/Range", RangeRequest { key: key.into(), range_end })?;
        let entry = |KeyValue { key, value, mod_revision: revision, lease }| Entry {
            key: String::from_utf8_lossy(&key).into(),
            value,
            revision,
            lease,
        };
        Ok(reply.kvs.into_iter().map(entry).collect())
    }

    pub fn get(&self, key: &str) -> Result<Option<Entry>> {
        Ok(self.range(key, Vec::new())?.pop())
    }

    /// The keys that begin with `folder` and a slash, as they were at one moment.
    pub fn list(&self, folder: &str) -> Result<Vec<Entry>> {
        self.range(&format!("{folder}/"), format!("{folder}0").into())
    }

    /// Only if the key is at that `revision`, or with zero, is absent. Then it returns the new revision. A `lease` of
    /// zero is none.
    pub fn put_if(&self, key: &str, revision: i64, value: Vec<u8>, lease: i64) -> Result<Option<i64>> {
        let put = Some(PutRequest { key: key.into(), value, lease });
        self.transact(key, revision, RequestOp { put, delete: None })
    }

    pub fn delete_if(&self, key: &str, revision: i64) -> Result<()> {
        let delete = Some(DeleteRangeRequest { key: key.into() });
        self.transact(key, revision, RequestOp { put: None, delete }).map(drop)
    }

    fn transact(&self, key: &str, revision: i64, operation: RequestOp) -> Result<Option<i64>> {
        let compare = vec![Compare { target: MOD_REVISION, key: key.into(), mod_revision: Some(revision) }];
        let reply: TxnResponse = self.call("KV/Txn", TxnRequest { compare, success: vec![operation] })?;
        Ok(reply.header.filter(|_| reply.succeeded).map(|header| header.revision))
    }

    pub fn grant(&self, seconds: i64) -> Result<i64> {
        self.call("Lease/LeaseGrant", LeaseGrantRequest { ttl: seconds }).map(|it: LeaseResponse| it.id)
    }

    /// Returns false if the lease has expired.
    pub fn renew(&self, lease: i64) -> Result<bool> {
        self.call("Lease/LeaseKeepAlive", LeaseRequest { id: lease }).map(|it: LeaseResponse| it.ttl > 0)
    }

    pub fn revoke(&self, lease: i64) -> Result<()> {
        self.call("Lease/LeaseRevoke", LeaseRequest { id: lease })
    }
}

impl Drop for Etcd {
    /// It does not wait for a name that is still being looked up.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
