//! Comparing a cache line's eight words at once.
#![allow(unsafe_code)]

use recore_engine::Kernels;

/// A bit for each little-endian word that equals `wanted` but for its low `ignored` bits.
#[inline(always)]
pub fn matches(kernels: Kernels, line: &[u8; 64], wanted: u64, ignored: u32) -> u8 {
    let mask = u64::MAX << ignored;
    // The compiler makes forty instructions of the loop below.
    #[cfg(target_arch = "x86_64")]
    if kernels.has_avx512() {
        use std::arch::x86_64::*;
        // SAFETY: the processor has these instructions, and the load is of the line's own 64 bytes.
        return unsafe {
            let words = _mm512_loadu_si512(line.as_ptr().cast());
            let differences = _mm512_xor_si512(words, _mm512_set1_epi64(wanted as i64));
            _mm512_testn_epi64_mask(differences, _mm512_set1_epi64(mask as i64))
        };
    }
    _ = kernels;
    let mut found = 0;
    for (lane, &word) in line.as_chunks().0.iter().enumerate() {
        found |= u8::from((u64::from_le_bytes(word) ^ wanted) & mask == 0) << lane;
    }
    found
}
