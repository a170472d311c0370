//! The object that says which others are a copy's files. Replacing it is the only step that changes the copy.

use std::collections::BTreeMap;

use object_store::{ObjectStoreExt, PutMode, UpdateVersion};
use recore_common::{Result, bail, error};
use serde::{Deserialize, Serialize};

use crate::location::{HEAD_KEY, Location};

const FORMAT: u32 = 1;
const MAX_BYTES: u64 = 256 << 20;

/// The prefix of the files' objects.
pub const DATA: &str = "data";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Head {
    format: u32,
    /// The uid of the store that it is a copy of.
    pub store: String,
    /// Rises with each copy.
    pub generation: u32,
    /// By their names in a store's directory.
    pub files: BTreeMap<String, Object>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Object {
    /// Below `DATA`.
    pub key: String,
    pub bytes: u64,
}

impl Head {
    pub fn new(store: &str, generation: u32, files: BTreeMap<String, Object>) -> Self {
        Self { format: FORMAT, store: store.into(), generation, files }
    }

    /// That of the copy at `place`, if there is one, with its version.
    pub fn read(place: &Location) -> Result<Option<(Self, UpdateVersion)>> {
        #[derive(Deserialize)]
        struct Versioned {
            format: u32,
        }
        let object = place.join(HEAD_KEY)?;
        let found = match object.wait(object.store.get(&object.path))? {
            Err(cause @ object_store::Error::NotFound { .. })
                if !cause.to_string().contains("NoSuchBucket") =>
            {
                return Ok(None);
            }
            found => found.map_err(|cause| object.failed("read", cause))?,
        };
        if found.meta.size > MAX_BYTES {
            bail!(Damaged, "{} is not recore's: it has {} bytes", object.url(), found.meta.size);
        }
        let version = UpdateVersion { e_tag: found.meta.e_tag.clone(), version: found.meta.version.clone() };
        let json = object.wait(found.bytes())?.map_err(|cause| object.failed("read", cause))?;
        let malformed = |cause| error!(Damaged, "{} is damaged, or is not recore's: {cause}", object.url());
        if let later @ 2.. = serde_json::from_slice::<Versioned>(&json).map_err(malformed)?.format {
            bail!(
                NewerFormat,
                "{} has format version {later}, but this release reads only up to {FORMAT}; upgrade recore",
                object.url()
            );
        }
        Ok(Some((serde_json::from_slice(&json).map_err(malformed)?, version)))
    }

    /// Puts it in place of that version, or with `None`, where there is none.
    pub fn replace(&self, place: &Location, old: Option<UpdateVersion>) -> Result<()> {
        let (object, json) =
            (place.join(HEAD_KEY)?, serde_json::to_vec(self).expect("it has only text keys"));
        let mode = old.map_or(PutMode::Create, PutMode::Update);
        let Err(cause) = object.put_if(&json, mode)? else { return Ok(()) };
        // Only the reply may have been lost, and then a retry has met this very head.
        match Self::read(place)? {
            Some((found, _)) if found == *self => Ok(()),
            Some((found, _)) if found.generation >= self.generation => {
                bail!(
                    Locked,
                    "another copy to {} ended during this one, and is whole; copy again to replace it",
                    place.url()
                )
            }
            _ => Err(object.failed("write", cause)),
        }
    }
}
