//! Takes the peer's frames, trusting none of their numbers. One that breaks a rule ends the connection.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use recore_common::{Error, Result, Status};

use super::frame::{self, Header, Kind, RANGE_BYTES, Resolved};
use super::outbox::Frame;
use super::socket::Spans;
use super::{Request, Route, Stream, local_spans};
use crate::endpoint::line::{DEPTH, Watch};
use crate::endpoint::mapping::Mapping;
use crate::endpoint::rdma::Events;
use crate::endpoint::region::Use;
use crate::endpoint::{Descriptor, Direction, MAX_MESSAGE_BYTES, MAX_PIECES, Transport};

/// Small frames share a system call. Most of a large one goes straight to its place.
const BUFFER_BYTES: usize = 16 << 10;
const MAX_TEXT_BYTES: usize = 64 << 10;

pub struct Reader<'a> {
    stream: &'a Stream,
    buffer: Vec<u8>,
    unread: Range<usize>,
    files: VecDeque<OwnedFd>,
}

impl<'a> Reader<'a> {
    pub fn new(stream: &'a Stream) -> Self {
        Self { stream, buffer: vec![0; BUFFER_BYTES], unread: 0..0, files: VecDeque::new() }
    }

    /// Returns why the connection ended.
    pub fn run(mut self) -> Result<Infallible> {
        let line = &self.stream.line;
        loop {
            let header = Header::parse(&self.bytes(Header::BYTES, Header::BYTES)?);
            let header = header.ok_or_else(|| line.broken_rule("an unknown kind of frame"))?;
            match header.kind {
                Kind::Read => self.serve_transfer(header, Direction::Read)?,
                Kind::Write => self.serve_transfer(header, Direction::Write)?,
                Kind::Resolve => self.serve_resolve(header)?,
                Kind::Done | Kind::Refused => self.take_answer(header)?,
                Kind::Message => line.deliver(self.bytes(header.count as usize, MAX_MESSAGE_BYTES)?),
                Kind::Credit => line.add_credit(header.count as usize)?,
                Kind::Revoke => _ = self.stream.state.lock().unwrap().routes.remove(&header.region),
                Kind::Goodbye => line.expect_last(header.ticket),
            }
        }
    }

    fn receive(&mut self, into: Option<&mut [u8]>) -> Result<usize> {
        let stream = self.stream;
        let (count, file) =
            stream.socket.receive(into.unwrap_or(&mut self.buffer)).map_err(|it| stream.lost(it))?;
        self.files.extend(file);
        if self.files.len() > DEPTH {
            Err(stream.line.broken_rule("files that were not asked for"))
        } else {
            Ok(count)
        }
    }

    /// At least one byte, and at most `most`.
    fn some(&mut self, most: u64) -> Result<&[u8]> {
        if self.unread.is_empty() {
            self.unread = 0..self.receive(None)?;
        }
        let start = self.unread.start;
        self.unread.start += most.min(self.unread.len() as u64) as usize;
        Ok(&self.buffer[start..self.unread.start])
    }

    fn bytes(&mut self, len: usize, limit: usize) -> Result<Vec<u8>> {
        if len > limit {
            return Err(self.stream.line.broken_rule("a frame that is too long"));
        }
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            filled += if self.unread.is_empty() && len - filled >= BUFFER_BYTES {
                self.receive(Some(&mut bytes[filled..]))?
            } else {
                let some = self.some((len - filled) as u64)?;
                bytes[filled..][..some.len()].copy_from_slice(some);
                some.len()
            };
        }
        Ok(bytes)
    }

    fn fill(&mut self, mut spans: Spans) -> Result<()> {
        self.unread.start = self.unread.end - spans.fill(&self.buffer[self.unread.clone()]).len();
        self.stream.socket.receive_into(&mut spans).map_err(|cause| self.stream.lost(cause))
    }

    fn skip(&mut self, mut len: u64) -> Result<()> {
        while len > 0 {
            len -= self.some(len)?.len() as u64;
        }
        Ok(())
    }

    fn watch(&self) -> Watch {
        self.stream.endpoint.watchdog.watch(&self.stream.line)
    }

    fn serve_transfer(&mut self, header: Header, direction: Direction) -> Result<()> {
        let watch = self.watch();
        let listed = self.bytes(header.count as usize * RANGE_BYTES, MAX_PIECES * RANGE_BYTES)?;
        let spans = self.stream.endpoint.regions.find(header.region).and_then(|region| {
            region.descriptor().check(direction, frame::ranges(&listed))?;
            region.check_on_host()?;
            Ok(Spans::new(region, frame::ranges(&listed)))
        });
        let answer = match (direction, spans) {
            (Direction::Read, Ok(spans)) => {
                Ok(Frame { body: Some(spans), _held: Some(Arc::new(watch)), ..done(header, &[]) })
            }
            (Direction::Write, Ok(spans)) => self.fill(spans).map(|()| Ok(done(header, &[])))?,
            (Direction::Read, Err(refusal)) => Err(refusal),
            (Direction::Write, Err(refusal)) => {
                frame::ranges(&listed).try_for_each(|(_, len)| self.skip(len))?;
                Err(refusal)
            }
        };
        self.answer(header, answer)
    }

    fn serve_resolve(&mut self, header: Header) -> Result<()> {
        // The use lasts until the answer is posted, so that a revocation comes after it.
        let region = self.stream.endpoint.regions.find(header.region);
        self.answer(
            header,
            region.as_ref().map_err(Error::clone).and_then(|region| self.resolve(header, region)),
        )
    }

    fn resolve(&self, header: Header, region: &Use) -> Result<Frame> {
        let Descriptor { id, len, access } = region.descriptor();
        region.descriptor().check(Direction::Read, std::iter::empty())?;
        let rdma = self.stream.link.as_ref().map(|link| link.expose(region)).transpose()?;
        let file = (self.stream.transport == Transport::Shm).then(|| region.share_file()).flatten();
        let json =
            serde_json::to_vec(&Resolved { len, access, inode: file.as_deref().and_then(inode_of), rdma });
        self.stream.state.lock().unwrap().resolved.insert(id);
        Ok(Frame { file, ..done(header, &json.expect("it has only text keys")) })
    }

    fn answer(&self, request: Header, answer: Result<Frame>) -> Result<()> {
        if self.stream.outbox.answers() >= DEPTH {
            return Err(self.stream.line.broken_rule("too many requests at once"));
        }
        let frame = answer.unwrap_or_else(|cause| {
            let region = u128::from(!matches!(cause, Error { status: Status::Denied, .. }));
            let refused = Header { ticket: request.ticket, region, ..Header::of(Kind::Refused) };
            refused.counting(cause.to_string().as_bytes()).into()
        });
        self.stream.post(Frame { is_answer: true, ..frame });
        Ok(())
    }

    fn take_answer(&mut self, header: Header) -> Result<()> {
        let line = &self.stream.line;
        let text = self.bytes(header.count as usize, MAX_TEXT_BYTES)?;
        let request = self.stream.state.lock().unwrap().unanswered.remove(&header.ticket);
        match request.ok_or_else(|| line.broken_rule("an answer to no request"))? {
            request if header.kind == Kind::Refused => {
                let kind = if header.region == 0 { Status::Denied } else { Status::Unavailable };
                request
                    .fail(Error::new(kind, format!("at {}, {}", line.peer, String::from_utf8_lossy(&text))));
            }
            Request::Transfer(transfer) => {
                let is_read = transfer.direction == Direction::Read;
                let result = if is_read { self.fill(local_spans(&transfer)) } else { Ok(()) };
                let result = result.map_err(|cause| line.end(cause));
                transfer.settle(result.clone());
                result?;
            }
            Request::Resolve(id, asker) => {
                let route = self.route(id, &text).ok_or_else(|| line.broken_rule("a malformed route"))?;
                self.stream.state.lock().unwrap().routes.insert(id, route.clone());
                _ = asker.send(Ok(route));
            }
        }
        Ok(())
    }

    /// A file that did not come, or cannot be mapped, only makes the route slower.
    fn route(&mut self, id: u128, json: &[u8]) -> Option<Route> {
        let Resolved { len, access, inode, rdma } = serde_json::from_slice(json).ok()?;
        let descriptor = Descriptor { id, len, access };
        if self.stream.link.is_some() {
            return Some(Route::Rdma(descriptor, rdma?));
        }
        let file = inode.and_then(|_| self.files.pop_front()).filter(|file| inode_of(file) == inode);
        let mapping = file.and_then(|file| Mapping::of_peer(&file, len, access));
        Some(mapping.map_or(Route::Stream, |mapping| Route::Mapped(descriptor, Arc::new(mapping))))
    }
}

fn inode_of(file: &OwnedFd) -> Option<u64> {
    rustix::fs::fstat(file).ok().map(|status| status.st_ino)
}

fn done(request: Header, json: &[u8]) -> Frame {
    Header { ticket: request.ticket, ..Header::of(Kind::Done) }.counting(json).into()
}
