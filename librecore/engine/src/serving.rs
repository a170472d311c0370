//! What the read-only copies of a store have in common: followers and frozen files.

use std::sync::Arc;

use recore_common::{Result, error};

use crate::batch::{Applied, Mutation, TableHandle, check_matches};
use crate::schema::{Description, Schema, SchemaEdit, Settings};
use crate::util::DType;

/// A copy has its source's initializer, and no optimizer state. It drops no row by itself.
pub fn schema_of_copy(source: &Description, dtype: Option<DType>) -> Schema {
    let Settings { init, dtype: own, .. } = source.schema.settings;
    let mut schema = Schema::from(Settings { init, dtype: dtype.unwrap_or(own), ..Settings::default() });
    schema.dense_keys = source.schema.dense_keys;
    schema
}

/// A copy takes what a model does as it is built, so that the trainer's own code can serve. `find` gives a table
/// with its source's description. Errors call the copy `what`.
pub fn apply_to_copy(
    what: &str,
    mutation: Mutation,
    find: impl FnOnce(&str) -> Option<(Arc<TableHandle>, Description)>,
) -> Result<Applied> {
    match mutation {
        Mutation::CreateTable { name, width, schema, exist_ok } => {
            let missing =
                || error!(NotFound, "the {what} has no table {name:?}; its source must make it first");
            let (table, source) = find(name).ok_or_else(missing)?;
            let new = Description::new(name, width, schema);
            check_matches(&*TableHandle::new(&source, |_| Ok(()))?, &new, exist_ok).map(|()| table.into())
        }
        Mutation::Configure(_, SchemaEdit::Offer(_)) => Ok(Applied::default()),
        Mutation::SetRate(table, lr) => table.set_lr(lr).map(|_| Applied::default()),
        _ => check_copy_writable(what).map(|()| Applied::default()),
    }
}

/// It always fails.
pub fn check_copy_writable(what: &str) -> Result<()> {
    Err(error!(ReadOnly, "a {what} cannot be changed; change the store that it is a copy of"))
}
