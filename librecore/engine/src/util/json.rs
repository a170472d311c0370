//! Help for serialized types.

/// A field that came after version 1 is written only when it is used, so tags and messages stay the same.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}
