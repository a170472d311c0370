//! Views of callers' rows, which may be a block of columns in a wider array.
#![allow(unsafe_code)]

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Range;

use recore_common::{Result, require};

use crate::util::try_with_capacity;

/// Checks that `len` floats are `rows` rows of `width`, `stride` apart, and returns the stride.
pub fn checked_stride(
    what: &str,
    len: usize,
    stride: Option<usize>,
    rows: usize,
    width: usize,
) -> Result<usize> {
    let stride = stride.unwrap_or(width);
    require!(stride >= width, "{what} has a stride of {stride}, less than its width of {width}");
    let most = rows as u128 * stride as u128;
    let least = most.saturating_sub((stride - width) as u128);
    require!(
        (least..=most).contains(&(len as u128)),
        "{what} has {len} values, but {rows} rows of width {width} need {least}"
    );
    Ok(stride)
}

/// Rows to read from.
#[derive(Clone)]
pub struct Matrix<'a> {
    data: Cow<'a, [f32]>,
    rows: usize,
    width: usize,
    stride: usize,
}

impl<'a> Matrix<'a> {
    /// Views `data` as `rows` rows of `width`, `stride` apart if given. Errors call it `what`.
    pub fn new(
        what: &str,
        data: &'a [f32],
        stride: Option<usize>,
        (rows, width): (usize, usize),
    ) -> Result<Self> {
        let stride = checked_stride(what, data.len(), stride, rows, width)?;
        Ok(Self { data: data.into(), rows, width, stride })
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.width)
    }

    /// `width` is the matrix's own: passing it lets a kernel keep it constant.
    #[inline(always)]
    pub fn row(&self, at: usize, width: usize) -> &[f32] {
        &self.data[at * self.stride..][..width]
    }

    /// The rows in `range`, in as few slices as their layout allows.
    #[inline(always)]
    pub(crate) fn runs(&self, range: Range<usize>) -> impl Iterator<Item = &[f32]> {
        let step = if self.stride == self.width { range.len().max(1) } else { 1 };
        range.step_by(step).map(move |at| self.row(at, step * self.width))
    }

    /// A packed copy.
    pub fn into_owned(self) -> Result<Matrix<'static>> {
        let mut packed = try_with_capacity(self.rows * self.width)?;
        self.runs(0..self.rows).for_each(|run| packed.extend_from_slice(run));
        Ok(self.with_buffer(packed))
    }

    /// A matrix of the same shape over a packed copy of the rows.
    pub(crate) fn with_buffer(&self, packed: Vec<f32>) -> Matrix<'static> {
        Matrix { data: packed.into(), rows: self.rows, width: self.width, stride: self.width }
    }

    pub(crate) fn into_buffer(self) -> Vec<f32> {
        self.data.into_owned()
    }
}

/// Where a read puts its results.
pub struct Outputs<'a> {
    pub rows: MatrixMut<'a>,
    pub state: Option<MatrixMut<'a>>,
    pub found: Option<&'a mut [u8]>,
}

/// Rows to write to. Unlike slices, several can interleave in one array.
pub struct MatrixMut<'a> {
    start: *mut f32,
    rows: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it is an exclusive borrow of its rows, as a `&mut [f32]` would be.
unsafe impl Send for MatrixMut<'_> {}

impl<'a> MatrixMut<'a> {
    /// Views `data` as packed rows. Errors call it `what`.
    pub fn new(what: &str, data: &'a mut [f32], shape: (usize, usize)) -> Result<Self> {
        // SAFETY: the slice is borrowed exclusively for `'a`.
        unsafe { Self::from_raw(what, data.as_mut_ptr(), data.len(), None, shape) }
    }

    /// Views `len` floats as `rows` rows of `width`, `stride` apart if given.
    ///
    /// # Safety
    /// `start` is aligned, not null, and valid for `len` floats. For `'a`, nothing else uses the rows;
    /// the gaps between them are free.
    pub unsafe fn from_raw(
        what: &str,
        start: *mut f32,
        len: usize,
        stride: Option<usize>,
        (rows, width): (usize, usize),
    ) -> Result<Self> {
        let stride = checked_stride(what, len, stride, rows, width)?;
        Ok(Self { start, rows, width, stride, borrow: PhantomData })
    }

    pub fn shape(&self) -> (usize, usize) {
        (self.rows, self.width)
    }

    /// `width` is the matrix's own: passing it lets a kernel keep it constant.
    #[inline(always)]
    pub fn row(&mut self, at: usize, width: usize) -> &mut [f32] {
        assert!(at < self.rows && width == self.width);
        // SAFETY: the row is within the checked bounds, and borrowed exclusively through `self`.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at * self.stride), width) }
    }

    /// As `row`, for each of several.
    #[inline(always)]
    pub fn rows(&mut self, range: Range<usize>, width: usize) -> impl Iterator<Item = &mut [f32]> {
        assert!(range.end <= self.rows && width == self.width);
        let (start, stride) = (self.start, self.stride);
        // SAFETY: as in `row`; rows do not overlap, and each is given once.
        range.map(move |at| unsafe { std::slice::from_raw_parts_mut(start.add(at * stride), width) })
    }

    /// The same rows, for a while.
    pub fn reborrow(&mut self) -> MatrixMut<'_> {
        MatrixMut { ..*self }
    }

    /// Splits off the first `rows` rows.
    pub fn take_rows(&mut self, rows: usize) -> Self {
        assert!(rows <= self.rows);
        let front = Self { rows, ..*self };
        self.start = self.start.wrapping_add(rows * self.stride);
        self.rows -= rows;
        front
    }
}
