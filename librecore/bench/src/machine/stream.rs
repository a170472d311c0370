//! The four kernels of John McCalpin's STREAM, by its rules: arrays of doubles, the best of ten runs leaving
//! out the first, and only the bytes that a kernel names counted.

use std::array;
use std::hint::black_box;
use std::ops::Range;
use std::sync::Barrier;
use std::time::Instant;

use recore_common::Result;
use recore_engine::{AlignedBuffer, Kernels, inlined};

use crate::system::{self, Affinity};
use crate::timing::{bandwidth, together};

const RUNS: usize = 10;
const SCALAR: f64 = 3.0;

#[derive(Clone, Copy)]
enum Kernel {
    Copy,
    Scale,
    Add,
    Triad,
}

/// Each with the number of arrays that it goes through.
const KERNELS: [(Kernel, usize); 4] =
    [(Kernel::Copy, 2), (Kernel::Scale, 2), (Kernel::Add, 3), (Kernel::Triad, 3)];

impl Kernel {
    #[inline(always)]
    fn apply(self, a: &mut [f64], b: &mut [f64], c: &mut [f64]) {
        // Were it known to be a plain copy, the compiler would call `memcpy`, which stores in another way.
        let zero = black_box(0);
        let all = a.iter_mut().zip(b).zip(c);
        match self {
            Self::Copy => all.for_each(|((a, _), c)| *c = f64::from_bits(a.to_bits() | zero)),
            Self::Scale => all.for_each(|((_, b), c)| *b = SCALAR * *c),
            Self::Add => all.for_each(|((a, b), c)| *c = *a + *b),
            Self::Triad => all.for_each(|((a, b), c)| *a = *b + SCALAR * *c),
        }
    }
}

/// In GB/s. The threads share three arrays of `bytes` each.
pub fn measure(threads: &[Affinity], bytes: usize) -> Result<[f64; 4]> {
    let (share, barrier) = (bytes.div_ceil(threads.len()).next_multiple_of(64), Barrier::new(threads.len()));
    let make = |thread: &Affinity| {
        system::pin(thread.first_touch)?;
        Ok([system::touched(share)?, system::touched(share)?, system::touched(share)?])
    };
    let arrays = together(threads, make)?;
    let spans = together(threads.iter().zip(arrays), |(thread, arrays)| {
        // The others would wait for ever for one that left at once.
        let pinned = system::pin(thread.cpu);
        let spans = run(arrays, &barrier);
        pinned.map(|()| spans)
    })?;
    Ok(array::from_fn(|kernel| {
        let time = |run: usize| {
            let all = spans.iter().map(|spans| &spans[run][kernel]);
            let (start, end) = (all.clone().map(|it| it.start).min()?, all.map(|it| it.end).max()?);
            Some(end - start)
        };
        let best = (1..RUNS).filter_map(time).min().expect("there is a thread");
        bandwidth(KERNELS[kernel].1 * share * threads.len(), best.as_secs_f64())
    }))
}

/// When each kernel of each run began and ended.
fn run(mut arrays: [AlignedBuffer; 3], barrier: &Barrier) -> [[Range<Instant>; 4]; RUNS] {
    let [a, b, c] = arrays.each_mut().map(|array| bytemuck::cast_slice_mut::<_, f64>(array.bytes()));
    let kernels = Kernels::best();
    a.fill(1.0);
    array::from_fn(|_| {
        KERNELS.map(|(kernel, _)| {
            barrier.wait();
            let begun = Instant::now();
            inlined!(kernels.run(), || kernel.apply(black_box(a), black_box(b), black_box(c)));
            begun..Instant::now()
        })
    })
}

#[test]
fn the_kernels_do_streams_arithmetic() {
    let (mut a, mut b, mut c) = ([2.0; 9], [0.0; 9], [0.0; 9]);
    KERNELS.iter().for_each(|(kernel, _)| kernel.apply(&mut a, &mut b, &mut c));
    assert_eq!((a, b, c), ([30.0; 9], [6.0; 9], [8.0; 9]));
}
