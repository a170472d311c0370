//! The kernels, and their arguments. Each structure is laid out as the one of its name in this folder's sources,
//! which say what the fields mean. Addresses are `usize`.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};
use recore_common::Result;
use recore_copy::Stream;
use recore_copy::gpu::{Device, Kernel, Program};

static PROGRAM: Program = Program {
    source: concat!(
        include_str!("cells.cu"),
        include_str!("transfer.cu"),
        include_str!("parts.cu"),
        include_str!("sort.cu"),
        include_str!("rules.cu"),
        include_str!("merge.cu"),
        include_str!("update.cu"),
    ),
    ptx: include_str!("kernels.ptx"),
};

/// A kernel whose argument is a `T`.
pub struct Typed<T>(&'static Device, Kernel, std::marker::PhantomData<fn(&T)>);

impl<T> Typed<T> {
    /// Queues it on at least that many threads, for each of `rows` along y.
    ///
    /// # Safety
    /// The argument's arrays are as long as its counts say, and valid until the stream has passed the kernel.
    #[allow(unsafe_code)]
    pub unsafe fn launch(&self, threads: usize, rows: usize, argument: &T, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.0.driver().launch(self.1, (threads, rows), argument, stream) }
    }
}

macro_rules! kernels {
    ($($name:ident($argument:ty)),* $(,)?) => {
        pub struct Kernels {
            $(pub $name: Typed<$argument>,)*
        }

        impl Kernels {
            pub fn load(device: &'static Device) -> Result<Self> {
                let find = |name: &str| device.kernel(&PROGRAM, CStr::from_bytes_with_nul(name.as_bytes()).unwrap());
                Ok(Self { $($name: Typed(device, find(concat!(stringify!($name), "\0"))?, Default::default()),)* })
            }
        }
    };
}

kernels! {
    upload(Transfer), download(Transfer),
    gather(Parts), pack(Parts), list_terms(Parts),
    count_digits(Pass), sum_counts(Pass), place_pairs(Pass),
    begin_step(Step), find_groups(Step), sum_long_groups(Step), sum_groups(Step), measure(Norm),
    judge_step(Step), prepare_rows(Step), update_rows(Step),
}

pub const HEADER_BYTES: usize = 16;
pub const PAIR_BYTES: usize = 8;
pub const TERM_BYTES: usize = 16;
pub const GROUP_BYTES: usize = 32;
pub const TABLE_BYTES: usize = size_of::<TableStep>() + size_of::<recore_engine::FlatRule>() + 8;
pub const COUNTS_BYTES: usize = 8;

pub const DIRTY: u8 = 2;
pub const MEAN: u32 = 1;
pub const MISSING_ZEROS: u32 = 2;
pub const HAS_PADDING: u32 = 4;
pub const TAKEN: u32 = 0;
pub const SKIPPED: u32 = 1;
pub const FAULT: u32 = 2;

pub const MAX_PARTS: usize = 32;
pub const LANES: usize = 32;
pub const DIGITS: usize = 256;
pub const TILE: usize = 1024;
pub const LONG: usize = 128;
pub const SLICE: usize = 8;

/// For a team that divides that many items: log2 of its threads.
pub fn team_shift(items: usize) -> u32 {
    items.clamp(1, LANES).next_power_of_two().ilog2()
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Cells {
    pub start: usize,
    pub headers: usize,
    pub cell_bytes: usize,
}

#[derive(Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    pub dtype: u32,
    pub width: u32,
    pub state_width: u32,
    pub state_offset: u32,
}

impl Shape {
    /// For a team that divides a row's columns.
    pub fn team_shift(self) -> u32 {
        team_shift(self.width.div_ceil(4) as usize)
    }
}

#[repr(C)]
pub struct Transfer {
    pub cells: Cells,
    pub shape: Shape,
    pub rows: usize,
    pub state: usize,
    pub keys: usize,
    pub slots: usize,
    pub flags: usize,
    pub count: u32,
    pub shift: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Part {
    pub slots: usize,
    pub offsets: usize,
    pub weights: usize,
    pub rows: usize,
    pub packed: usize,
    pub stride: usize,
    pub shape: Shape,
    pub row_count: u32,
    pub flags: u32,
    pub shift: u32,
    pub first: u32,
    pub table: u32,
    pub scale: f32,
}

#[derive(Default)]
#[repr(C)]
pub struct Parts {
    pub cells: Cells,
    pub pairs: usize,
    pub terms: usize,
    pub parts: [Part; MAX_PARTS],
}

impl Typed<Parts> {
    /// As `launch`, with a team for each row of each part. `common` gives the argument's other fields.
    ///
    /// # Safety
    /// As for `launch`.
    #[allow(unsafe_code)]
    pub unsafe fn launch_parts(&self, mut common: Parts, parts: &[Part], stream: Stream) -> Result<()> {
        parts.chunks(MAX_PARTS).try_for_each(|parts| {
            common.parts[..parts.len()].copy_from_slice(parts);
            let threads = parts.iter().map(|part| (part.row_count as usize) << part.shift).max();
            // SAFETY: the caller's promise.
            unsafe { self.launch(threads.unwrap_or(0), parts.len(), &common, stream) }
        })
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Pass {
    pub from: usize,
    pub to: usize,
    pub counts: usize,
    pub before: usize,
    pub count: u32,
    pub tiles: u32,
    pub shift: u32,
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct TableStep {
    pub shape: Shape,
    pub on_nonfinite: u32,
    pub first_rule: u32,
    pub rule_count: u32,
    pub known_untaken: u32,
    pub untaken: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Step {
    pub cells: Cells,
    pub given: usize,
    pub rules: usize,
    pub verdicts: usize,
    pub tables: usize,
    pub counts: usize,
    pub pairs: usize,
    pub terms: usize,
    pub sorted_terms: usize,
    pub groups: usize,
    pub long_groups: usize,
    pub sums: usize,
    pub table_count: u32,
    pub pair_count: u32,
    pub stride: u32,
    pub squares: u32,
    pub shift: u32,
}

#[repr(C)]
pub struct Norm {
    pub step: Step,
    pub order: f64,
    pub results: usize,
}
