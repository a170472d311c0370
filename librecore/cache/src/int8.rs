//! Finding again the levels of an int8 row, which a backend gives as floats.

/// Replaces the values by their levels, and gives the scale and the offset that turn those into the same values.
///
/// The offset is the least value. The greatest was rounded on its way, so the scale may be a few floats away from
/// the one that it suggests.
pub fn to_levels(row: &mut [f32]) -> [f32; 2] {
    let (offset, greatest) =
        row.iter().fold((f32::MAX, f32::MIN), |(low, high), &it| (low.min(it), high.max(it)));
    let suggested = (greatest - offset) / 255.0;
    let level = |scale: f32, value: f32| match scale > 0.0 {
        // Adding 2^23 rounds to a whole number.
        true => (((value - offset) / scale).min(255.0) + 8_388_608.0) - 8_388_608.0,
        false => 0.0,
    };
    let is_exact =
        |&scale: &f32| row.iter().fold(true, |all, &it| all & (offset + scale * level(scale, it) == it));
    let nearby =
        [0, 1, -1, 2, -2, 3, -3].map(|by| f32::from_bits(suggested.to_bits().saturating_add_signed(by)));
    let scale = nearby.into_iter().find(is_exact).unwrap_or(suggested);
    row.iter_mut().for_each(|value| *value = level(scale, *value));
    [scale, offset]
}

#[test]
fn the_levels_give_the_same_values() {
    use recore_engine::{DType, Format, Rounding, mix};
    let uniform = |seed: u64| (mix(seed) >> 40) as f32 / (1 << 23) as f32 - 1.0;
    for seed in 0..100_000u64 {
        let format = Format::new(DType::Int8, 1 + seed as usize % 23);
        let [center, spread] =
            [1, 2].map(|it| uniform(seed << 8 | it) * (30.0 * uniform(seed << 8 | it << 6)).exp2());
        let mut row =
            Vec::from_iter((0..format.width as u64).map(|at| center + spread * uniform(seed << 32 | at)));
        let mut cell = vec![0; format.bytes()];
        format.encode(&row, &mut cell, Rounding::Nearest);
        format.decode(&cell, &mut row);
        let mut levels = row.clone();
        let [scale, offset] = to_levels(&mut levels);
        assert_eq!(
            Vec::from_iter(levels.iter().map(|&it| offset + scale * f32::from(it as u8))),
            row,
            "{seed}"
        );
    }
}
