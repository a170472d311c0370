//! Vectors whose size a caller controls: running out of memory is an error, not an abort.

use recore_common::Result;

/// As `Vec::with_capacity`.
pub fn try_with_capacity<T>(items: usize) -> Result<Vec<T>> {
    let mut empty = Vec::new();
    empty.try_reserve_exact(items)?;
    Ok(empty)
}

/// As `vec![value; items]`.
pub fn try_filled<T: Clone>(value: T, items: usize) -> Result<Vec<T>> {
    let mut filled = try_with_capacity(items)?;
    filled.resize(items, value);
    Ok(filled)
}

/// As `to_vec`.
pub fn try_to_vec<T: Clone>(items: &[T]) -> Result<Vec<T>> {
    let mut copy = try_with_capacity(items.len())?;
    copy.extend_from_slice(items);
    Ok(copy)
}
