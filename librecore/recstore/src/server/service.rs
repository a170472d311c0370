//! RecStore's five methods, whichever protocol brings them.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use prost::Message;
use recore_cluster::{Charge, Frontend};
use recore_common::{Error, Result, Status, bail, contain_panic, error, require};
use recore_engine::Backend;
use serde::Deserialize;
use serde_json::Value;

use crate::keyspace::{KeySpace, get_metadata};
use crate::protocol::extension::ExtRequest;
use crate::protocol::messages::*;
use crate::protocol::payload::{self, Item};
use crate::protocol::placement::{PLACEMENT, Placement};
use crate::reports::{Operation, timed};

/// No command has need of more, and each of its arguments takes many times its size to hold.
const MAX_COMMAND_BYTES: usize = 1 << 20;
const RELOADED_FLOATS: usize = 1 << 20;

/// A file of rows that a server may be told to load.
pub trait RowFile {
    /// Its rows, and their width.
    fn shape(&self) -> (u64, usize);
    /// Those rows, with their keys.
    fn read(&self, rows: Range<u64>) -> Result<(Vec<u64>, Vec<f32>)>;
}

/// Opens one, and checks its header.
pub type OpenRows = fn(&Path) -> Result<Box<dyn RowFile>>;

pub struct Request {
    /// What RecStore's reports call its protocol's server.
    pub side: &'static str,
    pub method: Method,
    pub message: Bytes,
    /// If it is not empty, it has the keys or rows in place of the message.
    pub attachment: Bytes,
    pub is_read_only: bool,
}

pub struct Service {
    pub(super) server: Frontend,
    pub(super) space: KeySpace,
    pub(super) open_rows: OpenRows,
}

fn decode<M: Message + Default>(message: Bytes) -> Result<M> {
    M::decode(message).map_err(|cause| error!(InvalidArgument, "the request is malformed: {cause}"))
}

/// RecStore's clients expect bad input to show only in this flag.
fn is_done(result: Result<()>) -> Result<bool> {
    match result {
        Err(Error { status: Status::InvalidArgument | Status::NonFinite, .. }) => Ok(false),
        result => result.map(|()| true),
    }
}

fn success(is_done: bool) -> Response {
    Response::Message(Success { success: Some(is_done) }.encode_to_vec())
}

impl Request {
    fn or_attachment(&self, field: Bytes) -> Bytes {
        if self.attachment.is_empty() { field } else { self.attachment.clone() }
    }
}

fn read_only() -> Error {
    error!(ReadOnly, "the token allows only reading")
}

impl Service {
    /// The charge is for the response, until it has been sent.
    pub fn call(&self, request: Request) -> Result<(Response, Charge)> {
        let mut charge = self.server.charge(request.is_read_only);
        let response = contain_panic(|| match request.method {
            Method::Get => self.get(&request, &mut charge),
            Method::Command => {
                let reply = self.command(&request)?;
                charge.add(reply.len())?;
                Ok(Response::Message(CommandResponse { reply: reply.into() }.encode_to_vec()))
            }
            _ if request.is_read_only => Err(read_only()),
            Method::Put => self
                .observe(&request, Operation::Write, |keys| self.put(&request, keys))
                // RecStore's gRPC client goes on as if it had succeeded.
                .inspect_err(|cause| {
                    tracing::error!(cause = cause.message, "refused a put, so its rows are not stored")
                })
                .map(|()| success(true)),
            Method::Update => {
                let mut misplaced = Ok(());
                let update = |keys: &mut usize| self.update(&request, keys, &mut misplaced);
                let result = self.observe(&request, Operation::Update, update);
                misplaced.and_then(|()| is_done(result)).map(success)
            }
            Method::Init => {
                is_done(self.observe(&request, Operation::Init, |_| self.init(&request))).map(success)
            }
        });
        Ok((response?, charge))
    }

    /// `serve` sets the number of keys.
    fn observe<T>(
        &self,
        request: &Request,
        operation: Operation,
        serve: impl FnOnce(&mut usize) -> Result<T>,
    ) -> Result<T> {
        self.server.observe(["read", "write", "update", "alter"][operation as usize], |counted| {
            timed(request.side, operation, |keys| serve(keys).inspect(|_| *counted = *keys))
        })
    }

    /// Once a client has recorded that the rows are sharded, only this shard's keys are taken.
    fn check_placed(&self, keys: impl Iterator<Item = u64>) -> Result<()> {
        Placement(self.server.read(|store| get_metadata(store, PLACEMENT))?).check(keys)
    }

    fn get(&self, request: &Request, charge: &mut Charge) -> Result<Response> {
        let GetRequest { keys, ask } = decode(request.message.clone())?;
        if let Some(ask) = ask {
            let answer = Some(self.answer(&ask, request.is_read_only)?);
            return Ok(Response::Message(GetResponse { answer, ..Default::default() }.encode_to_vec()));
        }
        let keys = request.or_attachment(keys);
        self.observe(request, Operation::Read, |count| {
            *count = keys.len() / 8;
            // Finding a key takes about as much memory as a short row.
            charge.add(payload::size(keys.len() / 8, keys.len()))?;
            let keys = payload::parse_keys(&keys)?;
            self.check_placed(keys.iter().copied())?;
            let get = |store: &dyn Backend| {
                self.space.get(store, &keys, |bytes| charge.add(bytes), payload::encode)
            };
            self.server.read(get).map(Response::Rows)
        })
    }

    fn answer(&self, ask: &str, is_read_only: bool) -> Result<String> {
        let ask: ExtRequest = serde_json::from_str(ask)
            .map_err(|cause| error!(InvalidArgument, "the extension request is malformed: {cause}"))?;
        let mut answer = Value::Null;
        let respond = |store: &dyn Backend| self.space.answer(store, ask).map(|it| answer = it);
        match ask {
            ExtRequest::Info | ExtRequest::ListKeys { .. } | ExtRequest::GetMetadata { .. } => {
                self.server.read(respond)
            }
            _ if is_read_only => Err(read_only()),
            _ => self.server.change(respond),
        }?;
        Ok(answer.to_string())
    }

    fn put(&self, request: &Request, keys: &mut usize) -> Result<()> {
        let PutRequest { parameter_value } = decode(request.message.clone())?;
        let bytes = request.or_attachment(parameter_value);
        let items = payload::parse(&bytes)?;
        *keys = items.len();
        self.check_placed(items.iter().map(|item| item.key))?;
        self.server.change(|store| self.space.put(store, &items))
    }

    /// `misplaced` gets the one refusal whose words a client needs.
    fn update(&self, request: &Request, keys: &mut usize, misplaced: &mut Result<()>) -> Result<()> {
        let update: TableRequest = decode(request.message.clone())?;
        if update.encoded_len() != request.message.len() {
            bail!(
                NewerFormat,
                "the update has fields of a later RecStore, perhaps a learning rate, which would be lost"
            );
        }
        let table_name = update.table_name.unwrap_or_default();
        let bytes = request.or_attachment(update.payload.unwrap_or_default());
        let items = payload::parse(&bytes)?;
        *keys = items.len();
        self.check_placed(items.iter().map(|item| item.key))
            .inspect_err(|cause| *misplaced = Err(cause.clone()))?;
        self.server.change(|store| {
            require!(self.space.is_registered(store, &table_name)?, "there is no table {table_name:?}");
            self.space.update(store, &items, update.lr)
        })
    }

    fn init(&self, request: &Request) -> Result<()> {
        #[derive(Deserialize)]
        struct Shape {
            #[serde(rename = "num_embeddings")]
            _rows: u64,
            #[serde(rename = "embedding_dim")]
            _width: u64,
        }
        let TableRequest { table_name, payload, .. } = decode(request.message.clone())?;
        let (table_name, payload) = (table_name.unwrap_or_default(), payload.unwrap_or_default());
        let is_object = payload.trim_ascii_start().starts_with(b"{");
        require!(
            is_object && serde_json::from_slice::<Shape>(&payload).is_ok(),
            "the table's shape is malformed"
        );
        self.server.change(|store| self.space.register(store, &table_name))
    }

    fn command(&self, request: &Request) -> Result<Vec<u8>> {
        require!(
            request.message.len() <= MAX_COMMAND_BYTES,
            "a command has at most {MAX_COMMAND_BYTES} bytes"
        );
        let CommandRequest { command, arg1, arg2 } = decode(request.message.clone())?;
        let count =
            if let [only] = &arg1[..] { only[..].try_into().ok().map(i64::from_le_bytes) } else { None };
        let refuse = |why: &str| Err(error!(InvalidArgument, "{why}"));
        match (command, count) {
            (CLEAR | RELOAD, _) if request.is_read_only => Err(read_only()),
            (CLEAR, _) => {
                self.server.change(|store| self.space.clear(store))?;
                tracing::warn!("cleared the store");
                Ok(Vec::new())
            }
            (RELOAD, _) if arg1.len() == 1 && !arg2.is_empty() => {
                self.reload(&arg2)?;
                tracing::warn!("replaced the store's rows from files");
                Ok(Vec::new())
            }
            (RELOAD, _) => refuse("RELOAD_PS takes one config path, and one or more files"),
            (LOAD_FAKE, Some(count @ 0..=0x100_0000)) => Ok(vec![0xAB; count as usize]),
            (LOAD_FAKE, _) => refuse("LOAD_FAKE_DATA takes one 64-bit count from 0 to 2^24"),
            (DUMP_FAKE, Some(count @ 1..=0x400_0000)) if count % 4 == 0 => Ok(b"ok".into()),
            (DUMP_FAKE, _) => refuse("DUMP_FAKE_DATA takes one 64-bit count from 4 to 2^26, a multiple of 4"),
            _ => refuse(&format!("there is no command {command}")),
        }
    }

    /// A file that is missing and one that is elsewhere get the same error, so it tells nothing of the host.
    fn within_directory(&self, name: &[u8]) -> Result<PathBuf> {
        let (name, directory) = (Path::new(OsStr::from_bytes(name)), self.server.directory());
        let inside = directory.and_then(|it| it.canonicalize().ok()).and_then(|directory| {
            let path = directory.join(name).canonicalize().ok();
            path.filter(|path| path.starts_with(&directory) && path.is_file())
        });
        inside.ok_or_else(|| error!(InvalidArgument, "{name:?} is no file in the server's directory"))
    }

    /// Replaces all rows with the files'. Their headers are checked before any goes.
    fn reload(&self, names: &[Bytes]) -> Result<()> {
        let paths = names.iter().map(|name| self.within_directory(name)).collect::<Result<Vec<_>>>()?;
        paths.iter().try_for_each(|path| (self.open_rows)(path).map(drop))?;
        let load_all = |put: &dyn Fn(&[Item]) -> Result<()>| {
            let load = |path: &PathBuf| {
                let file = (self.open_rows)(path)?;
                let (count, width) = file.shape();
                let at_once = (RELOADED_FLOATS / width).max(1);
                (0..count).step_by(at_once).try_for_each(|start| {
                    let (keys, rows) = file.read(start..count.min(start + at_once as u64))?;
                    let rows = rows.chunks_exact(width).map(bytemuck::cast_slice);
                    put(&keys.iter().zip(rows).map(|(&key, row)| Item { key, row }).collect::<Vec<_>>())
                })
            };
            paths.iter().try_for_each(load).map_err(Error::part_way)
        };
        self.server.change(|store| self.space.replace(store, load_all))
    }
}
