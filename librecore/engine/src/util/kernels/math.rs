//! Arithmetic on rows, in shapes that compile to vector instructions.

const LANES: usize = 16;

/// Floats that `map_columns` can change.
pub trait Floats {
    fn get(&self) -> &[f32];
    fn set<const N: usize>(&mut self, at: usize, values: [f32; N]);
}

impl Floats for &mut [f32] {
    #[inline(always)]
    fn get(&self) -> &[f32] {
        self
    }

    #[inline(always)]
    fn set<const N: usize>(&mut self, at: usize, values: [f32; N]) {
        *self[at..].first_chunk_mut().expect("they fit") = values;
    }
}

/// Replaces each column of the `N` rows in `targets` by `f` of that column and of `source`'s.
#[inline(always)]
pub fn map_columns<const N: usize>(
    mut targets: [impl Floats; N],
    source: &[f32],
    f: impl Fn([f32; N], f32) -> [f32; N],
) {
    for target in &targets {
        assert_eq!(target.get().len(), source.len());
    }
    let done = map_blocks::<N, LANES>(&mut targets, source, 0, &f);
    let done = map_blocks::<N, 4>(&mut targets, source, done, &f);
    map_blocks::<N, 1>(&mut targets, source, done, &f);
}

/// Maps as many blocks of `L` columns as there are from `start` on, and returns where they end.
#[inline(always)]
fn map_blocks<const N: usize, const L: usize>(
    targets: &mut [impl Floats; N],
    source: &[f32],
    start: usize,
    f: &impl Fn([f32; N], f32) -> [f32; N],
) -> usize {
    // Whole blocks are loaded before any is stored, so the compiler need not prove the rows disjoint.
    let blocks = source[start..].as_chunks::<L>().0;
    for (at, &source) in blocks.iter().enumerate() {
        let mut block = [[0.0; L]; N];
        for row in 0..N {
            block[row] = targets[row].get()[start..].as_chunks().0[at];
        }
        for lane in 0..L {
            let column = (*f)(std::array::from_fn(|row| block[row][lane]), source[lane]);
            for row in 0..N {
                block[row][lane] = column[row];
            }
        }
        for row in 0..N {
            targets[row].set(start + at * L, block[row]);
        }
    }
    start + blocks.len() * L
}

/// `out = weight * row`
#[inline(always)]
pub fn set_scaled(out: &mut [f32], weight: f32, row: &[f32]) {
    map_columns([out], row, |_, value| [weight * value]);
}

/// `sum += weight * row`
#[inline(always)]
pub fn add_scaled(sum: &mut [f32], weight: f32, row: &[f32]) {
    map_columns([sum], row, |[sum], value| [sum + weight * value]);
}

#[inline(always)]
pub fn sum_of_squares(row: &[f32]) -> f32 {
    let (blocks, rest) = row.as_chunks::<LANES>();
    let mut lanes = [0.0; LANES];
    for block in blocks {
        lanes = std::array::from_fn(|lane| lanes[lane] + block[lane] * block[lane]);
    }
    // Left to see the additions below, the compiler turns the loop above into scalar code.
    let lanes = std::hint::black_box(lanes);
    let eight: [f32; 8] = std::array::from_fn(|lane| lanes[lane] + lanes[lane + 8]);
    let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    rest.iter().fold((four[0] + four[2]) + (four[1] + four[3]), |sum, value| sum + value * value)
}

/// The bits of the largest magnitude. As integers they keep their order, with NaN above infinity.
#[inline(always)]
pub fn largest_bits(row: &[f32]) -> u32 {
    row.iter().fold(0, |largest, value| value.abs().to_bits().max(largest))
}

/// NaN if any value is.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    f32::from_bits(largest_bits(values))
}

/// What a load of 16 lanes also does: adds float32 values to a sum, repeats one, or converts values to float32.
#[derive(Clone, Copy)]
pub enum LaneOp {
    Add,
    Broadcast,
    F32,
    F16,
    Bf16,
    U8,
}
