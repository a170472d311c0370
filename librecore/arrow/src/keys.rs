//! The keys that a column of ids stands for.

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayAccessor, downcast_integer_array};
use arrow_schema::DataType::{self, *};
use recore_common::{Result, bail};
use recore_engine::key_of_text;

/// Whether its values are strings or bytes, whose keys are their hashes.
pub fn is_text(kind: &DataType) -> bool {
    match kind {
        Dictionary(_, values) => is_text(values),
        _ => matches!(
            kind,
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView | FixedSizeBinary(_)
        ),
    }
}

/// Sets a key for each id, of which there are as many. Errors number the rows from `first_row`.
pub fn write_keys(ids: &dyn Array, first_row: u64, keys: &mut [u64]) -> Result<()> {
    assert!(ids.len() == keys.len());
    if let Some(at) =
        ids.logical_nulls().filter(|it| it.null_count() > 0).and_then(|it| it.iter().position(|it| !it))
    {
        bail!(InvalidArgument, "the id of row {} is null, and has no key", first_row + at as u64);
    }
    write_any(ids, keys)
}

/// A null gets some key.
fn write_any(ids: &dyn Array, keys: &mut [u64]) -> Result<()> {
    fn hash<A: ArrayAccessor<Item: AsRef<[u8]>>>(ids: A, keys: &mut [u64]) {
        keys.iter_mut().enumerate().for_each(|(at, key)| *key = key_of_text(ids.value(at).as_ref()));
    }
    // A negative integer wraps, so -1 is 2^64-1 at any size.
    #[allow(clippy::unnecessary_cast)]
    {
        downcast_integer_array!(
            ids => keys.iter_mut().zip(ids.values()).for_each(|(key, &id)| *key = id as u64),
            Utf8 => hash(ids.as_string::<i32>(), keys),
            LargeUtf8 => hash(ids.as_string::<i64>(), keys),
            Utf8View => hash(ids.as_string_view(), keys),
            Binary => hash(ids.as_binary::<i32>(), keys),
            LargeBinary => hash(ids.as_binary::<i64>(), keys),
            BinaryView => hash(ids.as_binary_view(), keys),
            FixedSizeBinary(_) => hash(ids.as_fixed_size_binary(), keys),
            Dictionary(..) => write_encoded(ids, keys)?,
            other => bail!(InvalidArgument, "ids must be integers or strings, not {other}")
        );
    }
    Ok(())
}

/// A few rows may refer to a large dictionary, so that is hashed whole only if it is the shorter.
fn write_encoded(ids: &dyn Array, keys: &mut [u64]) -> Result<()> {
    let (places, values) = (ids.as_any_dictionary().keys(), ids.as_any_dictionary().values());
    write_any(places, keys)?;
    let mut known = vec![0; if values.len() <= 16 * keys.len() { values.len() } else { 0 }];
    if !known.is_empty() {
        write_any(values, &mut known)?;
    }
    for key in keys {
        match usize::try_from(*key).ok().filter(|&place| place < values.len()) {
            Some(place) if known.is_empty() => write_any(&values.slice(place, 1), std::slice::from_mut(key))?,
            Some(place) => *key = known[place],
            None => bail!(InvalidArgument, "an id's index {key} is past its dictionary"),
        }
    }
    Ok(())
}
