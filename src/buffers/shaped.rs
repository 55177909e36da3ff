//! Buffers that are more than a row of elements.

use super::{Buffer, Dense, Kind, Memory};
use crate::error::{Error, Result};

/// A dense buffer with dimensions, which cudarc's slices lack.
#[derive(Clone, Debug)]
pub struct Shaped<B> {
    data: B,
    shape: Vec<usize>,
}

impl<B: Dense> Shaped<B> {
    /// `shape` is row-major. An empty one is a scalar's.
    ///
    /// # Errors
    /// Unless `data` has as many elements as `shape` holds.
    pub fn new(data: B, shape: impl Into<Vec<usize>>) -> Result<Self> {
        let (shape, len) = (shape.into(), data.memory().len());
        match elements(&shape) == len {
            true => Ok(Self { data, shape }),
            false => Err(Error::invalid_input(format!("{len} elements cannot have the shape {shape:?}"))),
        }
    }

    /// The elements.
    pub fn data(&self) -> &B {
        &self.data
    }

    /// The elements, without the shape.
    pub fn into_data(self) -> B {
        self.data
    }
}

/// No buffer has `usize::MAX` elements, so a count that overflows fits none.
pub(super) fn elements(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

impl<B: Dense> Buffer for Shaped<B> {
    fn kind(&self) -> Kind {
        self.data.kind()
    }

    fn size_in_bytes(&self) -> usize {
        self.data.size_in_bytes()
    }

    fn shape(&self) -> Vec<usize> {
        self.shape.clone()
    }
}

impl<B: Dense> Dense for Shaped<B> {
    type Element = B::Element;

    fn memory(&self) -> Memory<'_, B::Element> {
        self.data.memory()
    }
}

/// A sparse buffer, as indices and values. The helpers move both and read neither, so any layout will do.
#[derive(Clone, Debug)]
pub struct Sparse<I, V> {
    indices: I,
    values: V,
    shape: Vec<usize>,
}

impl<I: Dense, V: Dense> Sparse<I, V> {
    /// `shape` is that of the dense buffer that this one stands for.
    pub fn new(indices: I, values: V, shape: impl Into<Vec<usize>>) -> Self {
        Self { indices, values, shape: shape.into() }
    }

    /// Where the values belong.
    pub fn indices(&self) -> &I {
        &self.indices
    }

    /// The elements that are not zero.
    pub fn values(&self) -> &V {
        &self.values
    }
}

impl<I: Dense, V: Dense> Buffer for Sparse<I, V> {
    fn kind(&self) -> Kind {
        self.values.kind().sparse()
    }

    fn size_in_bytes(&self) -> usize {
        self.indices.size_in_bytes() + self.values.size_in_bytes()
    }

    fn shape(&self) -> Vec<usize> {
        self.shape.clone()
    }
}
