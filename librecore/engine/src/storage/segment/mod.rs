//! Segments, the files of records, and the sets of them that hold a table's rows.

mod appender;
mod file;
mod point_reads;
mod salvage;
mod set;
mod shared;

pub use appender::Appender;
pub use file::{Appended, Segment, Selection};
pub use point_reads::{PointRead, read_points};
pub use salvage::{Salvaged, key_of};
pub use set::{SegmentMeta, SegmentSet};
pub use shared::SharedAppender;
