//! What a repair keeps of a log: its frames up to the first that is damaged.
//!
//! A step's result depends on all the changes before it, so none after a gap is applied.

use bytemuck::bytes_of;
use recore_common::{Error, Result, Status};
use serde::Serialize;

use super::frame::{FrameKind, Header, padding};
use super::{Frame, FrameBody, LogReader};
use crate::storage::{Catalog, Files, LogMeta, Numbered, OpenMode};

#[derive(Clone, Debug, Default, Serialize)]
pub struct RepairedLog {
    /// The calls that the new store's log has.
    pub kept_calls: u64,
    /// Whether it ends early, and how many later calls were found.
    pub is_cut: bool,
    pub lost_calls: u64,
}

/// Gives `take` the frames before any damage, and says whether there was some.
fn read_sound(reader: &mut LogReader, mut take: impl FnMut(Frame, &[u8]) -> Result<()>) -> Result<bool> {
    let mut body = FrameBody::default();
    loop {
        match reader.next(&mut body) {
            Ok(Some(frame)) => take(frame, body.bytes())?,
            Ok(None) => return Ok(false),
            Err(Error { status: Status::Damaged, .. }) => return Ok(true),
            Err(cause) => return Err(cause),
        }
    }
}

fn is_call(header: &Header) -> bool {
    header.kind() == Some(FrameKind::Mutation)
}

/// Into one file of a new store. It keeps nothing unless the new store `has_base`.
pub fn copy_log(from: &Files, log: &LogMeta, has_base: bool, to: &Files) -> Result<(LogMeta, RepairedLog)> {
    let (mut reader, mut found) = (LogReader::new(from, log)?, RepairedLog::default());
    let mut copy = LogMeta { files: Vec::new(), offset: 0, ..log.clone() };
    found.is_cut = !has_base;
    if has_base {
        let (number, mut end) = (to.take_number()?, 0);
        let name = Numbered::Log(number).name();
        let failed = |cause| to.failed("write", &name, cause);
        let file = to.disk.open(&name, OpenMode::Create).map_err(failed)?;
        found.is_cut = read_sound(&mut reader, |Frame { header, .. }, body| {
            file.write_at(&[bytes_of(&header), body, padding(body.len())].concat(), end).map_err(failed)?;
            end += header.frame_bytes();
            found.kept_calls += u64::from(is_call(&header));
            Ok(())
        })?;
        file.sync().map_err(failed)?;
        copy.files.extend((end > 0).then_some(number));
    }
    if found.is_cut {
        reader.visit_later(|_, header| {
            found.lost_calls += u64::from(is_call(&header));
            true
        })?;
    }
    Ok((copy, found))
}

/// For a catalog that was made from the manifests: the log from the last of its bases that the catalog has.
pub fn find_log(files: &Files, catalog: &Catalog) -> Result<Option<LogMeta>> {
    let is_log = |it: &Numbered| matches!(it, Numbered::Log(_));
    let mut numbers = Vec::from_iter(files.numbered()?.into_iter().filter(is_log).map(Numbered::number));
    numbers.sort_unstable();
    let first_header = |&number: &u32| {
        let (name, mut bytes) = (Numbered::Log(number).name(), [0; Header::BYTES]);
        files.disk.open(&name, OpenMode::Read { direct: false }).ok()?.read_at(&mut bytes, 0).ok()?;
        Header::parse(&bytes)
    };
    let Some(Header { salt, lsn, .. }) = numbers.first().and_then(first_header) else { return Ok(None) };
    let (whole, mut found) = (LogMeta { salt, files: numbers, lsn, ..LogMeta::default() }, None);
    read_sound(&mut LogReader::new(files, &whole)?, |frame, body| {
        let base = catalog.all().find(|it| it.uid.as_bytes() == body);
        if frame.kind == FrameKind::Base && (base.is_some() || body.is_empty()) {
            found = Some(whole.clone().starting_at(frame.position, base.cloned()));
        }
        Ok(())
    })?;
    Ok(found)
}
