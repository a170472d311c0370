//! Non-temporal stores, for output that would leave the cache before it is read, or that another core reads.
//!
//! A plain store first reads the cache line that it replaces, and these do not. They are used only on x86-64.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::ptr::copy_nonoverlapping;
use std::sync::LazyLock;

/// In bytes.
pub const CACHE_LINE: usize = 64;

/// Blocks shorter than this measured faster with plain stores, however many there were.
pub const MIN_STREAMED_BYTES: usize = 1024;

/// How far prefetches run ahead of a copy, from one block into the next.
pub const PREFETCH_DISTANCE: usize = 4096;

/// Past this much of a block, the hardware prefetcher takes over. Prefetching further ahead hinders it.
pub const PREFETCHED_BYTES: usize = 8 * CACHE_LINE;

/// Whether output of this size would leave the last-level cache before anyone read it.
pub fn exceeds_cache(bytes: usize) -> bool {
    /// About the most of it that one core can count on. Larger caches are shared among many.
    static CACHE_BYTES: LazyLock<usize> = LazyLock::new(|| {
        let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size");
        let kibibytes = size.unwrap_or_default().trim().trim_end_matches('K').parse().unwrap_or(0usize);
        kibibytes.clamp(16 << 10, 32 << 10) << 10
    });
    bytes > *CACHE_BYTES
}

/// The widest stores that a writer may use.
#[derive(Clone, Copy, PartialEq)]
pub enum Simd {
    Baseline,
    Avx,
    Avx512,
}

/// Copies with non-temporal stores, and fences them when it is dropped.
///
/// Its methods are always inlined, so call them from code that is compiled for its `Simd`.
pub struct StreamingWriter {
    bypasses_cache: bool,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    simd: Simd,
}

impl StreamingWriter {
    /// Unless it `bypasses_cache`, its copies are plain ones.
    ///
    /// # Safety
    /// The processor has `simd`. Nothing touches what it writes until it is dropped, on this thread.
    #[inline(always)]
    pub unsafe fn new(bypasses_cache: bool, simd: Simd) -> Self {
        Self { bypasses_cache: bypasses_cache && cfg!(target_arch = "x86_64"), simd }
    }

    /// As it was made, on x86-64.
    #[inline(always)]
    pub fn bypasses_cache(&self) -> bool {
        self.bypasses_cache
    }

    /// Copies a short row. It bypasses the cache if it is a multiple of 64 bytes long, and aligned to 16.
    #[inline(always)]
    pub fn copy_row(&self, target: &mut [f32], source: &[f32]) {
        assert!(target.len() == source.len());
        let (bytes, to) = (size_of_val(target), target.as_mut_ptr());
        if self.bypasses_cache && bytes.is_multiple_of(CACHE_LINE) && to.addr().is_multiple_of(16) {
            // SAFETY: the lengths are equal, the slices cannot overlap, and what `stream` needs is checked.
            unsafe { self.stream(to.cast(), source.as_ptr().cast(), bytes, |_| ()) }
        } else {
            target.copy_from_slice(source);
        }
    }

    /// Copies a long block of any alignment. Towards its end, it prefetches from `next_source` on.
    ///
    /// # Safety
    /// Both ranges are valid and do not overlap, and nothing else writes to them.
    #[inline(always)]
    pub unsafe fn copy_block(&self, to: *mut u8, from: *const u8, bytes: usize, next_source: usize) {
        // Only whole cache lines bypass the cache.
        let head =
            if self.bypasses_cache { (to.addr().wrapping_neg() % CACHE_LINE).min(bytes) } else { bytes };
        let tail = bytes - (bytes - head) % CACHE_LINE;
        let near_end = tail.saturating_sub(PREFETCH_DISTANCE).max(head);
        // SAFETY: the caller's promise. The four parts make up the block, and the middle two are whole lines.
        unsafe {
            if head > 0 {
                copy_nonoverlapping(from, to, head);
            }
            let ahead = from.addr() + head + PREFETCHED_BYTES;
            self.stream(to.add(head), from.add(head), near_end - head, |at| prefetch(ahead + at));
            self.stream(to.add(near_end), from.add(near_end), tail - near_end, |at| {
                prefetch(next_source + at)
            });
            if tail < bytes {
                copy_nonoverlapping(from.add(tail), to.add(tail), bytes - tail);
            }
        }
    }

    /// Calls `before_line` with the offset of each 64 bytes, and then copies them.
    ///
    /// # Safety
    /// As for `copy_block`. `bytes` is a multiple of 64, and unless it is zero, `to` is aligned to 16.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
    unsafe fn stream(&self, to: *mut u8, from: *const u8, bytes: usize, before_line: impl Fn(usize)) {
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! copy_lines {
                ($load:ident, $store:ident, $($offset:literal),+) => {
                    for at in (0..bytes / CACHE_LINE).map(|line| line * CACHE_LINE) {
                        before_line(at);
                        // SAFETY: in bounds and aligned, and `new` was promised the instructions.
                        unsafe {
                            let mut vectors = [$($load(from.add(at + $offset).cast())),+].into_iter();
                            $($store(to.add(at + $offset).cast(), vectors.next().unwrap());)+
                        }
                    }
                };
            }
            match self.simd {
                Simd::Avx512 if to.addr().is_multiple_of(64) => {
                    copy_lines!(_mm512_loadu_ps, _mm512_stream_ps, 0)
                }
                Simd::Avx if to.addr().is_multiple_of(32) => {
                    copy_lines!(_mm256_loadu_ps, _mm256_stream_ps, 0, 32)
                }
                _ => copy_lines!(_mm_loadu_ps, _mm_stream_ps, 0, 16, 32, 48),
            }
        }
    }
}

impl Drop for StreamingWriter {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if self.bypasses_cache {
            // SAFETY: every x86-64 processor has it.
            unsafe { _mm_sfence() };
        }
    }
}

/// Copies bytes that another core will read. Taking its cache lines from it costs more than bypassing them.
pub fn copy_for_another_core(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if from.len() >= MIN_STREAMED_BYTES && is_x86_feature_detected!("avx") {
        #[target_feature(enable = "avx")]
        fn stream(to: &mut [u8], from: &[u8]) {
            assert_eq!(to.len(), from.len());
            let (bytes, to, from) = (to.len(), to.as_mut_ptr(), from.as_ptr());
            // SAFETY: the slices are that long and cannot overlap, and the writer is dropped at once.
            unsafe { StreamingWriter::new(true, Simd::Avx).copy_block(to, from, bytes, from.addr()) }
        }
        // SAFETY: the processor has AVX.
        return unsafe { stream(to, from) };
    }
    to.copy_from_slice(from);
}

/// Starts loading a cache line. Any address will do.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it, and no address makes it fault.
    unsafe {
        _mm_prefetch(address as *const i8, _MM_HINT_T0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn modes() -> impl Iterator<Item = (bool, Simd)> {
        let found = [
            (true, Simd::Baseline),
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx"), Simd::Avx),
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx512f"), Simd::Avx512),
        ];
        found
            .into_iter()
            .filter(|(is_found, _)| *is_found)
            .flat_map(|(_, simd)| [(false, simd), (true, simd)])
    }

    #[test]
    fn a_row_is_copied_exactly_at_every_alignment() {
        let source: Vec<f32> = (1..=128u8).map(f32::from).collect();
        for (bypasses, simd) in modes() {
            for (start, len) in (0..16).flat_map(|start| [0, 1, 16, 17, 48, 128].map(|len| (start, len))) {
                let (mut out, mut expected) = ([0.0; 160], [0.0; 160]);
                expected[start..][..len].copy_from_slice(&source[..len]);
                // SAFETY: the processor has the instructions, and the writer is dropped at once.
                unsafe { StreamingWriter::new(bypasses, simd) }
                    .copy_row(&mut out[start..][..len], &source[..len]);
                assert_eq!(out, expected);
            }
        }
    }

    #[test]
    fn a_block_is_copied_exactly_at_every_alignment() {
        let source: Vec<u8> = (0..9000).map(|at| (at % 251 + 1) as u8).collect();
        for (start, len) in (0..64).flat_map(|start| [0, 1, 63, 64, 1024, 4097, 9000].map(|len| (start, len)))
        {
            let (mut out, mut expected) = ([0; 9100], [0; 9100]);
            expected[start..][..len].copy_from_slice(&source[..len]);
            copy_for_another_core(&mut out[start..][..len], &source[..len]);
            assert!(out == expected);
            for (bypasses, simd) in modes() {
                out.fill(0);
                let to = out[start..].as_mut_ptr();
                // SAFETY: both are long enough, and as above.
                unsafe { StreamingWriter::new(bypasses, simd).copy_block(to, source.as_ptr(), len, 0) };
                assert!(out == expected);
            }
        }
    }
}
