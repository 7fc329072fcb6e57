//! Safe wrappers of the isorand library, written by `isorand export`, version $version.
//!
//! Each method of `Generator` fills `out` on the calling thread, with the values of the Python
//! method that its comment names, and advances `offset` by `out.len()`. `ffi` declares the C entry
//! points, including those for CUDA.
#![allow(dead_code, clippy::too_many_arguments)]

use std::ffi::{c_int, c_void};
use std::fmt;

pub const ENGINE: &str = "$engine";

/// The key and counter word 3 that select a sequence of random words.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream {
    pub key: u64,
    pub c3: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Error {
$error_variants
    /// The slice `argument` has `length` elements, which does not match the other arguments.
    SliceLength { argument: &'static str, length: usize },
    /// The workspace could not be allocated.
    OutOfMemory { byte_count: usize },
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
$error_messages
            Self::SliceLength { argument, length } => write!(
                formatter,
                "the length of {argument} does not match the other arguments; got {length}"
            ),
            Self::OutOfMemory { byte_count } => {
                write!(formatter, "cannot allocate a workspace of {byte_count} bytes")
            }
        }
    }
}

impl std::error::Error for Error {}

/// Converts the status that a function of `ffi` returns.
pub fn check_status(status: c_int) -> Result<(), Error> {
    match status {
        0 => Ok(()),
$status_arms
        _ => Err(Error::Internal),
    }
}

/// Returns 1 for a parameter with an element for each sample, and 0 for a single element.
fn get_stride(argument: &'static str, length: usize, sample_count: usize) -> Result<i64, Error> {
    match length {
        _ if length == sample_count => Ok(1),
        1 => Ok(0),
        _ => Err(Error::SliceLength { argument, length }),
    }
}

/// Returns the length of the first axis of `argument`, whose other axes have `inner_shape`.
fn infer_length(
    argument: &'static str,
    length: usize,
    inner_shape: &[usize],
) -> Result<usize, Error> {
    match inner_shape.iter().fold(1usize, |product, &x| product.saturating_mul(x)) {
        _ if length == 0 => Ok(0),
        divisor if length.checked_rem(divisor) == Some(0) => Ok(length / divisor),
        _ => Err(Error::SliceLength { argument, length }),
    }
}

#[repr(C, align($workspace_alignment))]
struct WorkspaceBlock([u8; $workspace_alignment]);

/// A stream and a position in it, like Python's `isorand.Generator`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Generator {
    pub stream: Stream,
    pub offset: u64,
    spawn_count: u64,
}

impl From<Stream> for Generator {
    fn from(stream: Stream) -> Self {
        Self { stream, offset: 0, spawn_count: 0 }
    }
}

impl Generator {
    /// `isorand.default_rng(seed, engine=ENGINE)`
    pub fn new(seed: u64) -> Self {
        Stream { key: seed, c3: 0 }.into()
    }

    /// `fold_in(number)`
    #[must_use]
    pub fn fold_in(&self, number: u64) -> Self {
        let mut child = Stream::default();
        // SAFETY: both pointers come from references, so the call also cannot fail.
        unsafe { ffi::isorand_stream_fold_in(&self.stream, number, &mut child) };
        child.into()
    }

    /// `spawn(1)[0]`
    #[must_use]
    pub fn spawn(&mut self) -> Self {
        let mut child = Stream::default();
        // SAFETY: as in `fold_in`.
        unsafe { ffi::isorand_stream_spawn(&self.stream, self.spawn_count, &mut child) };
        self.spawn_count += 1;
        child.into()
    }

    /// Calls `run(stream, offset, workspace, workspace_bytes)`, and advances `offset` on success.
    #[inline]
    fn run_entry_point(
        &mut self,
        position_count: usize,
        get_workspace_size: impl FnOnce(*mut usize) -> c_int,
        run: impl FnOnce(*const Stream, u64, *mut c_void, usize) -> c_int,
    ) -> Result<(), Error> {
        let mut byte_count = 0;
        check_status(get_workspace_size(&mut byte_count))?;
        let mut workspace = Vec::<WorkspaceBlock>::new();
        workspace
            .try_reserve_exact(byte_count.div_ceil(size_of::<WorkspaceBlock>()))
            .map_err(|_| Error::OutOfMemory { byte_count })?;
        check_status(run(&self.stream, self.offset, workspace.as_mut_ptr().cast(), byte_count))?;
        self.offset += position_count as u64;
        Ok(())
    }
}

// SAFETY of each call below: its lengths and strides come from the slices whose pointers it passes.
impl Generator {
$methods
}

/// The declarations of isorand.h. `isorand_stream` is `Stream`.
pub mod ffi {
    use super::Stream;
    #[allow(unused_imports)]
    use std::ffi::{c_char, c_int, c_void};

    #[link(name = "isorand")]
    unsafe extern "C" {
        pub fn isorand_abi_version() -> c_int;
        pub fn isorand_status_text(status: c_int) -> *const c_char;
        pub fn isorand_stream_fold_in(parent: *const Stream, number: u64, child: *mut Stream) -> c_int;
        pub fn isorand_stream_spawn(parent: *const Stream, index: u64, child: *mut Stream) -> c_int;
$declarations
    }
}
