//! RecStore's rows as bytes: a count, each item's end, and the items, each a key, a width and floats.

use recore_common::{Result, require};
use recore_engine::{MAX_WIDTH, try_with_capacity};

const HEAD_BYTES: usize = 12;

/// A width of zero stands for no row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Item<'a> {
    pub key: u64,
    /// Floats, which may not be aligned.
    pub row: &'a [u8],
}

impl Item<'_> {
    pub fn width(&self) -> usize {
        self.row.len() / 4
    }
}

pub fn parse_keys(bytes: &[u8]) -> Result<Vec<u64>> {
    let (keys, rest) = bytes.as_chunks();
    require!(
        rest.is_empty() && !keys.is_empty(),
        "keys must be one or more of 8 bytes each; got {} bytes",
        bytes.len()
    );
    let mut parsed = try_with_capacity(keys.len())?;
    parsed.extend(keys.iter().map(|&key| u64::from_le_bytes(key)));
    Ok(parsed)
}

/// Every number must agree with every other.
pub fn parse(bytes: &[u8]) -> Result<Vec<Item<'_>>> {
    let Some((&count, rest)) = bytes.split_first_chunk() else {
        require!(bytes.is_empty(), "a payload of {} bytes is cut short", bytes.len());
        return Ok(Vec::new());
    };
    let count = i32::from_le_bytes(count);
    require!(
        usize::try_from(count).is_ok_and(|count| count <= rest.len() / (4 + HEAD_BYTES)),
        "a payload of {} bytes cannot have {count} items",
        bytes.len()
    );
    let (ends, all) = rest.split_at(4 * count as usize);
    let (mut items, mut start) = (try_with_capacity(count as usize)?, 0);
    for (at, &end) in ends.as_chunks().0.iter().enumerate() {
        let end = i32::from_le_bytes(end);
        let item = usize::try_from(end).ok().and_then(|end| all.get(start..end)).and_then(parse_item);
        require!(
            item.is_some(),
            "item {at} of the payload cannot end at {end}, or its width is wrong or above {MAX_WIDTH}"
        );
        items.extend(item);
        start = end as usize;
    }
    require!(start == all.len(), "the payload has {} bytes after its last item", all.len() - start);
    Ok(items)
}

fn parse_item(bytes: &[u8]) -> Option<Item<'_>> {
    let (&key, rest) = bytes.split_first_chunk()?;
    let (&width, row) = rest.split_first_chunk()?;
    let width = usize::try_from(i32::from_le_bytes(width)).ok()?;
    (width <= MAX_WIDTH && row.len() == 4 * width).then_some(Item { key: u64::from_le_bytes(key), row })
}

/// The size of a payload of that many items, with that many floats between them.
pub fn size(items: usize, floats: usize) -> usize {
    4 + items * (4 + HEAD_BYTES) + 4 * floats
}

pub fn encode(items: &[Item]) -> Result<Vec<u8>> {
    let size = size(items.len(), items.iter().map(Item::width).sum());
    require!(i32::try_from(size).is_ok(), "a payload has less than 2 GiB; ask for fewer keys");
    let (mut bytes, mut end) = (try_with_capacity(size)?, 0);
    bytes.extend((items.len() as u32).to_le_bytes());
    for item in items {
        end += (HEAD_BYTES + item.row.len()) as u32;
        bytes.extend(end.to_le_bytes());
    }
    for item in items {
        bytes.extend(item.key.to_le_bytes());
        bytes.extend((item.width() as u32).to_le_bytes());
        bytes.extend_from_slice(item.row);
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn example() -> Vec<u8> {
        let hex = "0200000014000000200000000700000000000000020000000000803f00000040090000000000000000000000";
        (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap()).collect()
    }

    #[test]
    fn a_row_and_a_missing_key_have_recstores_bytes() {
        let items = [Item { key: 7, row: bytemuck::cast_slice(&[1.0f32, 2.0]) }, Item { key: 9, row: &[] }];
        assert_eq!(encode(&items).unwrap(), example());
        assert_eq!(parse(&example()).unwrap(), items);
    }

    #[test]
    fn a_spoiled_payload_is_refused_or_read_as_it_stands() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for round in crate::rounds::rounds(200_000) {
            let mut bytes = example();
            for _ in 0..random.usize(1..3) {
                let at = random.usize(..bytes.len());
                bytes[at] = [0, 1, 0x7f, 0x80, 0xff, random.u8(..)][random.usize(..6)];
            }
            bytes.resize(if random.bool() { bytes.len() } else { random.usize(1..60) }, 0);
            if let Ok(items) = parse(&bytes) {
                assert_eq!(encode(&items).unwrap(), bytes);
                accepted += u64::from(round < 200_000);
            }
        }
        assert!((1000..100_000).contains(&accepted), "{accepted}");
    }
}
