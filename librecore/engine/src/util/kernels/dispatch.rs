//! Compiles a loop over rows once for each common format.

use super::{DType, Format, Kernels};

/// Makes the call with the closure as its last argument, and inlines that. Code gets a kernel's instruction set and
/// constants only by being inlined into it.
#[macro_export]
macro_rules! inlined {
    ($($callee:ident).+($($argument:expr),* $(,)?), $closure:expr $(,)?) => {
        $($callee).+($($argument,)* #[inline(always)] $closure)
    };
}

impl Kernels {
    /// As `run`, passing `format` as a constant if it is a common one, so that loops over a row unroll.
    pub fn run_at<R>(self, format: Format, body: impl FnOnce(Format) -> R) -> R {
        // Tests of the locking need only one copy of each loop, which is much quicker to compile.
        if cfg!(any(test, miri, thread_sanitizer)) {
            return body(format);
        }
        macro_rules! with {
            ($dtype:expr, $width:expr) => {
                inlined!(self.run_knowing(), |kernels| body(Format { dtype: $dtype, width: $width, kernels }))
            };
        }
        match (format.dtype, format.width) {
            (DType::F32, 8) => with!(DType::F32, 8),
            (DType::F32, 16) => with!(DType::F32, 16),
            (DType::F32, 32) => with!(DType::F32, 32),
            (DType::F32, 64) => with!(DType::F32, 64),
            (DType::F32, 128) => with!(DType::F32, 128),
            (DType::F32, width) => with!(DType::F32, width),
            (DType::F16, 64) => with!(DType::F16, 64),
            (DType::Int8, 64) => with!(DType::Int8, 64),
            (DType::Bf16, 64) => with!(DType::Bf16, 64),
            (dtype, 128) => with!(dtype, 128),
            (dtype, width) => with!(dtype, width),
        }
    }
}
