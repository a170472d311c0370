//! Copying a checkpoint to a prefix, in place of the one that is there.
//!
//! Invariants:
//! - An object's key says what it holds, so no upload changes the bytes under a key.
//! - A copy that read generation `g` uploads under `g + 1`. It uses only those objects and the head's, and it
//!   commits only if the head is still that of `g`.
//! - So once `g` is committed, no writer can commit an object of `g` or earlier that this head lacks.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;

use futures_util::{StreamExt, stream};
use object_store::{ObjectStore, PutMode, UpdateVersion};
use recore_common::{Error, Result, Status, bail, error};
use recore_engine::{Checkpoint, CheckpointReader, SavedFile, SavedFiles};

use crate::head::{DATA, Head, Object};
use crate::location::Location;
use crate::upload::Uploads;

/// What had to be uploaded, of all the checkpoint's files.
pub struct Copied {
    pub uploaded_bytes: u64,
    pub bytes: u64,
}

/// The part of an object's key after its generation.
fn identity(SavedFile { name, tag, bytes }: &SavedFile) -> String {
    format!("{tag:08x}-{bytes}-{name}")
}

/// `None` for an object that no copy made.
fn parse_key(key: &str) -> Option<(u32, &str)> {
    let (generation, identity) = key.split_once('/')?;
    let [tag, bytes, name] = identity.splitn(3, '-').collect::<Vec<_>>()[..] else { return None };
    let is_ours = tag.len() == 8
        && bytes.parse::<u64>().is_ok()
        && matches!(name.rsplit('.').next(), Some("segment" | "manifest" | "catalog"));
    Some((generation.parse().ok().filter(|_| is_ours)?, identity))
}

/// `progress` gets how many of how many bytes have been uploaded.
pub fn copy_checkpoint(
    reader: CheckpointReader,
    place: &Location,
    progress: impl Fn(u64, u64),
) -> Result<Copied> {
    if let Checkpoint { id, is_partial: true, .. } = reader.checkpoint() {
        bail!(
            Incomplete,
            "checkpoint {id} lacks the rows that had changed when the disk filled; take another"
        );
    }
    let (old, version) = Head::read(place)?.unzip();
    if old.is_none() {
        place.check_fits_a_copy()?;
    }
    if old.as_ref().is_some_and(|old| old.store != reader.store_uid()) {
        bail!(AlreadyExists, "{} holds a copy of another store; copy to a new place", place.url());
    }
    let generation = old.as_ref().map_or(Some(1), |old| old.generation.checked_add(1));
    let generation =
        generation.ok_or_else(|| error!(Damaged, "the head of {} is impossible", place.url()))?;
    let old_keys = HashSet::<&str>::from_iter(old.iter().flat_map(|it| it.files.values()).map(|it| &*it.key));

    // The listing also has what an attempt that was cut off has uploaded, and lacks what has been deleted.
    let (data, files) = (place.join(DATA)?, SavedFiles::new(reader));
    let (listed, mut usable) = (data.list()?, HashMap::new());
    for (_, key, bytes) in &listed {
        let found = parse_key(key).filter(|it| it.0 == generation || old_keys.contains(key.as_str()));
        usable.extend(found.map(|(_, identity)| ((identity.to_owned(), *bytes), key)));
    }
    let (mut objects, mut new) = (BTreeMap::new(), Vec::new());
    for file in files.list() {
        let found = usable.get(&(identity(&file), file.bytes));
        let key = found.map_or_else(|| format!("{generation}/{}", identity(&file)), ToString::to_string);
        new.extend(
            found.is_none().then(|| data.join(&key).map(|object| (file.clone(), object))).transpose()?,
        );
        objects.insert(file.name, Object { key, bytes: file.bytes });
    }

    check_conditions(&files, &data.join(&objects["catalog"].key)?)?;
    let uploaded_bytes = new.iter().map(|it| it.0.bytes).sum();
    upload_all(&files, &new, place, |done| progress(done, uploaded_bytes))?;
    let head = Head::new(files.reader().store_uid(), generation, objects);
    head.replace(place, version)?;

    // The last head's stay until the next copy, for those who are reading them. What is left is tried again then.
    let kept = HashSet::<&str>::from_iter(head.files.values().map(|it| &*it.key).chain(old_keys));
    let is_obsolete = |key: &str| parse_key(key).is_some_and(|it| it.0 <= generation) && !kept.contains(key);
    let obsolete =
        Vec::from_iter(listed.iter().filter(|it| is_obsolete(&it.1)).map(|it| Ok(it.0.path.clone())));
    _ = place.wait(place.store.delete_stream(stream::iter(obsolete).boxed()).count());
    Ok(Copied { uploaded_bytes, bytes: head.files.values().map(|it| it.bytes).sum() })
}

/// Refuses a service that ignores a write's condition, as some do. It tries them on the catalog, with its own bytes.
fn check_conditions(files: &SavedFiles, object: &Location) -> Result<()> {
    use object_store::Error::{AlreadyExists, Precondition};
    let catalog = files.read_at("catalog", 0, usize::MAX)?;
    let is_refused = |mode| match object.put_if(&catalog, mode)? {
        Err(AlreadyExists { .. } | Precondition { .. }) => Ok(true),
        put => put.map(|()| false).map_err(|cause| object.failed("write", cause)),
    };
    let other = UpdateVersion { e_tag: Some(format!("\"{:032}\"", 0)), version: None };
    if (is_refused(PutMode::Create)? || is_refused(PutMode::Create)?) && is_refused(PutMode::Update(other))? {
        return Ok(());
    }
    bail!(
        Unavailable,
        "this service ignores If-None-Match or If-Match, without which two copies could mix their files"
    )
}

fn upload_all(
    files: &SavedFiles,
    new: &[(SavedFile, Location)],
    place: &Location,
    progress: impl Fn(u64),
) -> Result<()> {
    let (mut uploads, mut done) = (Uploads::new(), 0);
    let unwrap = |cause: io::Error| cause.downcast::<Error>().expect("an upload's errors are ours");
    let started = new.iter().try_for_each(|(file, object)| {
        uploads.start(object, file.bytes, |upload| {
            files.read(&file.name, &mut |bytes| {
                done += bytes.len() as u64;
                upload.write_all(bytes).map(|()| progress(done)).map_err(unwrap)
            })
        })
    });
    match started {
        Err(cause @ Error { status: Status::Interrupted, .. }) => Err(cause),
        // The next attempt can use those that end, and the others free their parts.
        started => started.and(uploads.finish(place)),
    }
}
